# From the repository's root: docker build -f deploy/trainer.Dockerfile -t vigor-trainer:0.1.0 .
# The trainer and the built-in engine. torch's Linux wheels bring CUDA and NCCL with them, and the
# NVIDIA container runtime adds the driver.
FROM python:3.11-slim-bookworm
# Triton compiles a small C module when it is first used.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# A layer of its own, so that a change to the source does not fetch these gigabytes again.
RUN --mount=type=bind,source=constraints.txt,target=/src/constraints.txt \
    pip install --no-cache-dir --constraint /src/constraints.txt torch
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[trainer,engine,tensorboard]"
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home vigor \
    && install --directory --owner vigor --group vigor /srv/runs /srv/weights /srv/models
USER 10001
WORKDIR /srv
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
ENTRYPOINT ["vigor"]
CMD ["--help"]
