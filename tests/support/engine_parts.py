"""The built-in engine's scheduler, driven without a server or a thread."""

import random

import torch
from transformers import AutoModelForCausalLM

from vigor_engine import weights
from vigor_engine.choose_runner import choose_runner
from vigor_engine.sample import Distribution, Sample, Stops
from vigor_engine.scheduler import Scheduler
from vigor_engine.settings import Settings


@torch.inference_mode()
def load_runner(folder, **flags):
    settings = Settings(model=str(folder), device="cpu", **flags)
    model, _, _ = weights.load(settings)
    return choose_runner(model, settings.context_length, settings.cache_mb)


def prompts_sharing_starts():
    """Repeats, a prompt inside another, one token, and one long enough to be cut into blocks."""
    long = random.Random(0).choices(range(3, 250), k=300)
    return [long[:20], long[:20], long[:11], [*long[:8], 4, 5, 6], [7], long]


def new_samples(prompts, max_tokens, **distribution):
    stops = Stops(max_tokens)
    return [Sample(p, stops, Distribution(**distribution), i) for i, p in enumerate(prompts)]


@torch.inference_mode()
def run_to_end(runner, samples, max_running=256):
    scheduler = Scheduler(runner, max_running)
    scheduler.add(samples)
    while scheduler.has_work:
        scheduler.step()
    assert all(sample.finished.result() for sample in samples)
    return samples


def generate(runner, prompts, max_tokens, **distribution):
    return run_to_end(runner, new_samples(prompts, max_tokens, **distribution))


@torch.inference_mode()
def plain_logprobs(folder, samples, temperature=1.0):
    """The slow, obvious reference: one whole sequence at a time, in eager attention."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = []
    for sample in samples:
        logits = model(torch.tensor([sample.tokens])).logits[0, sample.prompt_length - 1 : -1]
        logprobs = (logits / temperature).log_softmax(-1)
        expected.append(logprobs.gather(1, torch.tensor(sample.completion)[:, None])[:, 0].tolist())
    return expected
