# From the repository's root: docker build -f deploy/trainer.Dockerfile -t vigor-trainer:0.1.0 .
# For `engine.transport = "broadcast"`, add --target broadcast --build-arg ENGINE_IMAGE=...
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.32.0

# The trainer and the built-in engine. torch's Linux wheels bring CUDA and NCCL with them, and the
# NVIDIA container runtime adds the driver.
FROM python:3.11-slim-bookworm AS trainer
# Triton compiles a small C module when it is first used. Without the verbs libraries, NCCL
# crosses nodes over TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# A layer of its own, so that a change to the source does not fetch these gigabytes again.
RUN --mount=type=bind,source=constraints.txt,target=/src/constraints.txt \
    pip install --no-cache-dir --constraint /src/constraints.txt torch
# More extras of vigor-rl, such as gym,wandb.
ARG EXTRAS=""
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints.txt \
    "/src[trainer,engine,tensorboard${EXTRAS:+,$EXTRAS}]"
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home vigor && mkdir /srv/launch && cd /srv \
    && install --directory --owner vigor --group vigor runs weights models kernels \
    launch/redis launch/verifier launch/agents launch/engine launch/allocator launch/trainer
USER 10001
WORKDIR /srv
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
ENTRYPOINT ["vigor"]
CMD ["--help"]

# NCCL refuses to connect ranks of different versions, so the trainer takes the engine's library.
FROM ${ENGINE_IMAGE} AS engine
RUN mkdir /export \
    && cp "$(python3 -c 'import nvidia.nccl as n; print(*n.__path__)')/lib/libnccl.so.2" /export \
    && { python3 -c 'import importlib.metadata as m; print("vllm==" + m.version("vllm").split("+")[0])' \
    || true; } > /export/requirements.txt

FROM trainer AS broadcast
USER 0
# A broadcast to vLLM uses vLLM's own sender.
RUN --mount=type=bind,target=/src --mount=type=bind,from=engine,source=/export,target=/export \
    pip install --no-cache-dir --constraint /src/constraints.txt \
    --requirement /export/requirements.txt "/src[trainer]" \
    && cp /export/libnccl.so.2 "$(python -c 'import nvidia.nccl as n; print(*n.__path__)')/lib/"
USER 10001

FROM trainer
