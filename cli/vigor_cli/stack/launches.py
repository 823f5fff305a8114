"""The command line and environment of each service. The user's own arguments go last, and win."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vigor_cli.stack.scripts import SCRIPTS
from vigor_proto import VigorError
from vigor_proto.limits import MAX_STOP_STRINGS
from vigor_trainer.config import Config
from vigor_trainer.config.learning import LoraConfig
from vigor_trainer.config.services import AllocatorConfig, EngineConfig

HOST = "127.0.0.1"
# The trainer leaves the GPU while an engine generates, but its CUDA and NCCL buffers stay.
_SHARED_GPU_FRACTION = 0.6
_CPU_CACHE_TOKENS = 32_768
# The only values that vLLM's --max-lora-rank takes.
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Layers that both servers know by the names that transformers gives them.
_COMMON_LORA_TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    port: int
    env: dict[str, str] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def verifier_launch(config: Config, port: int) -> Launch:
    """The judge's key is inherited, as `VIGOR_JUDGE_API_KEY`."""
    judge = config.judge
    settings = {
        "workers": config.verifier.workers,
        "judge-url": judge.url,
        "judge-model": judge.model,
        "judge-concurrency": judge.concurrency,
        "judge-options": json.dumps(judge.options) if judge.options else None,
    }
    flags = [*_flags(settings), *_repeated("plugin", config.reward_functions)]
    return Launch([*_serve("verifier", port), *flags, *config.verifier.args], port)


def allocator_launch(
    config: AllocatorConfig, port: int, engines: list[str], verifiers: list[str]
) -> Launch:
    flags = _flags({"namespace": config.namespace, "no-lookahead": not config.lookahead})
    flags += _repeated("engine", engines) + _repeated("verifier", verifiers)
    # The URL may hold a password, and anyone can read a command line.
    env = {"VIGOR_REDIS": config.redis} if config.redis else {}
    return Launch([*_serve("allocator", port), *flags, *config.args], port, env=env)


def agents_launch(
    config: Config, port: int, name: str, allocators: list[str], verifiers: list[str]
) -> Launch:
    """`name` is for an agent that the config does not name."""
    agent, options = config.agent, config.data.chat_template_kwargs
    assert agent is not None
    settings = {
        "model": config.model.name,
        "trust-remote-code": config.model.trust_remote_code,
        "chat-template-kwargs": json.dumps(options, default=str) if options else None,
        "name": agent.name or name,
        "function": agent.function,
        "environment": agent.environment,
        "command": shlex.join(agent.command) or None,
        "workers": agent.workers,
        "max-episodes": agent.max_episodes,
        "no-keep-reasoning": not agent.keep_reasoning,
        "chat-template": agent.chat_template,
        "response-template": agent.response_template,
    }
    flags = _flags(settings) + _repeated("tool", agent.tools)
    flags += _repeated("allocator", allocators) + _repeated("verifier", verifiers)
    return Launch([*_serve("agents", port), *flags, *agent.args], port)


def engine_launch(
    config: EngineConfig,
    model: str,
    port: int,
    gpus: list[str],
    *,
    lora: LoraConfig | None = None,
    trust_remote_code: bool = False,
) -> Launch:
    """With no `gpus`, the server is set up for the CPU."""
    build = {"builtin": _builtin, "vllm": _vllm, "sglang": _sglang}[config.kind]
    launch = build(config, model, port, bool(gpus), lora)
    command = launch.command + _flags({"trust-remote-code": trust_remote_code})
    env = launch.env | _tools_beside(config.python) | gpu_variables(gpus) | config.env
    return Launch(command + config.args, port, env)


def gpu_variables(gpus: list[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}


def _tools_beside(python: str | None) -> dict[str, str]:
    """The servers build kernels with programs of their own environment, such as ninja."""
    if not python or os.sep not in python:
        return {}
    return {"PATH": os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])}


def _builtin(
    config: EngineConfig, model: str, port: int, on_gpu: bool, lora: LoraConfig | None
) -> Launch:
    flags = {"model": model, "dtype": config.dtype, "context-length": config.context_length}
    return Launch([*_serve("engine", port, config.python), *_flags(flags)], port)


def _vllm(
    config: EngineConfig, model: str, port: int, on_gpu: bool, lora: LoraConfig | None
) -> Launch:
    broadcast = config.transport == "broadcast" and not lora
    flags: dict[str, object] = {
        "model": model,
        "host": HOST,
        "port": port,
        "dtype": _dtype(config, on_gpu),
        "max-model-len": config.context_length,
        "tensor-parallel-size": config.tensor_parallel,
        "gpu-memory-utilization": _memory_fraction(config, on_gpu),
        # Logprobs at the sampling temperature, and no defaults from generation_config.json.
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "enable-sleep-mode": config.colocate and on_gpu,
        "weight-transfer-config": '{"backend":"nccl"}' if broadcast and on_gpu else None,
        "enforce-eager": not on_gpu,
        # On a CPU, a seeded request whose prompt is cut into chunks kills the server.
        "no-enable-chunked-prefill": not on_gpu,
    }
    # The routes that pause and reload exist only in this mode.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_MAX_STOP_STRINGS": str(MAX_STOP_STRINGS)}
    if lora:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        flags |= {
            "enable-lora": True,
            "max-lora-rank": _vllm_lora_rank(lora.rank),
            "lora-target-modules": _lora_targets(lora),
            # Lets any mixture of experts load its experts' adapters as PEFT saves them.
            "enable-mixed-moe-lora-format": True,
        }
    if not on_gpu:
        # By default vLLM would compile for minutes, and take the trainer's cores and memory.
        env |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_HOST_IP": HOST,
            "VLLM_CPU_KVCACHE_SPACE": "4",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "TORCH_COMPILE_DISABLE": "1",
        }
    program = _keyed_module(config.python, "vllm.entrypoints.openai.api_server")
    return Launch(program + _flags(flags), port, env)


def _sglang(
    config: EngineConfig, model: str, port: int, on_gpu: bool, lora: LoraConfig | None
) -> Launch:
    flags: dict[str, object] = {
        "model-path": model,
        "host": HOST,
        "port": port,
        "dtype": _dtype(config, on_gpu),
        "context-length": config.context_length,
        "tp-size": config.tensor_parallel,
        "mem-fraction-static": _memory_fraction(config, on_gpu),
        "enable-metrics": True,
        "enable-memory-saver": config.colocate and on_gpu,
        "enable-weights-cpu-backup": config.colocate and on_gpu,
    }
    if lora:
        flags |= {
            "enable-lora": True,
            "max-lora-rank": lora.rank,
            "lora-target-modules": _lora_targets(lora) or "all",
            # By default it sets memory aside for eight adapters.
            "max-loras-per-batch": 1,
            "lora-backend": None if on_gpu else "torch_native",
        }
    if not on_gpu:
        flags |= {
            "device": "cpu",
            "attention-backend": "torch_native",
            "sampling-backend": "pytorch",
            "grammar-backend": "none",
            "disable-overlap-schedule": True,
            # By default SGLang would take the trainer's memory, and spin on one of its cores.
            "sleep-on-idle": True,
            "max-total-tokens": max(_CPU_CACHE_TOKENS, config.context_length or 0),
        }
    env = {} if on_gpu else {"SGLANG_HOST_IP": HOST}
    if on_gpu and config.transport == "broadcast":
        # Both ends must agree. The trainer has NCCL's default, which SGLang turns off if unset.
        env["NCCL_CUMEM_ENABLE"] = os.environ.get("NCCL_CUMEM_ENABLE", "1")
    program = _keyed_module(config.python, "sglang.launch_server")
    return Launch(program + _flags(flags), port, env)


def _vllm_lora_rank(rank: int) -> int:
    if rank > _VLLM_LORA_RANKS[-1]:
        raise VigorError(
            f"trainer.lora.rank is {rank}, and vLLM serves at most {_VLLM_LORA_RANKS[-1]}; "
            "lower it, or choose another engine.kind"
        )
    return min(allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank)


def _lora_targets(lora: LoraConfig) -> list[str] | None:
    """The layers that a server must prepare for adapters, or None for all that it can.

    Leaving the others alone keeps their faster kernels, as on a mixture's experts.
    """
    names = {target.rpartition(".")[2] for target in lora.targets}
    return sorted(names) if names and names <= _COMMON_LORA_TARGETS else None


def _dtype(config: EngineConfig, on_gpu: bool) -> str:
    return "float32" if config.dtype == "auto" and not on_gpu else config.dtype


def _memory_fraction(config: EngineConfig, on_gpu: bool) -> float | None:
    return config.memory_fraction or (_SHARED_GPU_FRACTION if config.colocate and on_gpu else None)


def _keyed_module(python: str | None, name: str) -> list[str]:
    return [python or sys.executable, str(SCRIPTS / "keyed_engine.py"), name]


def _serve(service: str, port: int, python: str | None = None) -> list[str]:
    program = [python or sys.executable, "-m", "vigor_cli"]
    return [*program, "serve", service, "--host", HOST, "--port", str(port)]


def _flags(values: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *value]
        elif value is not None and value is not False:
            words += [f"--{name}", str(value)]
    return words


def _repeated(name: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (f"--{name}", value)]
