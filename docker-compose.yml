# `docker compose up` on a GPU node trains configs/gsm8k.toml. docs/deployment.md has the settings,
# and the variants in deploy/compose/.
#
# `setup` runs first. From the run's config it writes each service's command line and secrets to a
# volume of that service's own, under /srv/launch, where the launcher of its container reads them.
name: vigor

x-hub: &hub
  HF_HOME: /srv/models/huggingface
  HF_TOKEN: ${HF_TOKEN:-}

x-unprivileged: &unprivileged
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-probe: &probe
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 1m

# Each container sees all GPUs, and `setup` gives each process its own.
x-gpus: &gpus
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: all
          capabilities: [gpu]

x-after-setup: &after-setup
  setup: {condition: service_completed_successfully}

services:
  setup:
    <<: *unprivileged
    build: &trainer-image
      context: .
      dockerfile: deploy/trainer.Dockerfile
      args: &extras {EXTRAS: "${VIGOR_EXTRAS:-}"}
    command: [prepare, compose, --out=/srv/launch]
    environment:
      <<: *hub
      VIGOR_ENGINE_KIND: vllm
      VIGOR_CONFIG: ${VIGOR_CONFIG:-configs/gsm8k.toml}
      VIGOR_OVERRIDES: ${VIGOR_OVERRIDES:-}
      VIGOR_GPUS: ${VIGOR_GPUS:-all}
      VIGOR_GPU_IDS: ${VIGOR_GPU_IDS:-}
      VIGOR_ENGINE_MEMORY: ${VIGOR_ENGINE_MEMORY:-}
      VIGOR_CONTEXT_LENGTH: ${VIGOR_CONTEXT_LENGTH:-}
      VIGOR_ENGINE_ARGS: ${VIGOR_ENGINE_ARGS:-}
      VIGOR_NAMESPACE: ${VIGOR_NAMESPACE:-}
      VIGOR_JUDGE_URL: ${VIGOR_JUDGE_URL:-}
      VIGOR_JUDGE_MODEL: ${VIGOR_JUDGE_MODEL:-}
      VIGOR_API_KEY: ${VIGOR_API_KEY:-}
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - runs:/srv/runs
      - weights:/srv/weights
      - models:/srv/models
      - kernels:/srv/kernels
      - launch-redis:/srv/launch/redis
      - launch-verifier:/srv/launch/verifier
      - launch-agents:/srv/launch/agents
      - launch-engine:/srv/launch/engine
      - launch-allocator:/srv/launch/allocator
      - launch-trainer:/srv/launch/trainer
    networks: [outside]
    deploy: *gpus
    restart: "no"

  redis:
    image: redis:8.2-alpine
    command: [redis-server, /srv/launch/redis/redis.conf, --appendonly, "yes",
              --appendfsync, always, --save, "", --maxmemory-policy, noeviction]
    security_opt: ["no-new-privileges:true"]
    volumes: ["journal:/data", "launch-redis:/srv/launch/redis:ro"]
    networks: [journal]
    depends_on: *after-setup
    healthcheck:
      <<: *probe
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /srv/launch/redis/password) redis-cli ping | grep -q PONG
    restart: unless-stopped

  verifier:
    <<: *unprivileged
    read_only: true
    build: {context: ., dockerfile: deploy/verifier.Dockerfile, args: *extras}
    entrypoint: [python3, /srv/launch/verifier/launcher.py, supervise, /srv/launch/verifier/launch.json]
    # For the reward functions. The sandbox keeps the model's programs out of these folders.
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - launch-verifier:/srv/launch/verifier:ro
    tmpfs: ["/tmp:size=2g,mode=1777"]
    pids_limit: 4096
    networks: [grading]
    depends_on: *after-setup
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8701/readyz')"]
    restart: unless-stopped

  # Idle unless the config has an [agent].
  agents:
    <<: *unprivileged
    read_only: true
    build:
      context: .
      dockerfile: deploy/agents.Dockerfile
      args: {PACKAGES: "${VIGOR_AGENT_PACKAGES:-}"}
    entrypoint: [python3, /srv/launch/agents/launcher.py, supervise, /srv/launch/agents/launch.json]
    environment: {HOME: /tmp}
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - runs:/srv/runs:ro
      - models:/srv/models:ro
      - launch-agents:/srv/launch/agents:ro
    tmpfs: ["/tmp:exec,mode=1777"]
    # The agent's tools have a route out.
    networks: [outside, grading]
    depends_on: *after-setup
    healthcheck:
      <<: *probe
      test:
        - CMD
        - python
        - -c
        - |
          import json, urllib.request
          if json.load(open("/srv/launch/agents/launch.json")):
              urllib.request.urlopen("http://127.0.0.1:8703/healthz")
      start_period: 10m
    restart: unless-stopped

  # All replicas, on the ports from 8000.
  engine:
    <<: *unprivileged
    image: &engine-image vllm/vllm-openai:v0.32.0
    entrypoint: [python3, /srv/launch/engine/launcher.py, supervise, /srv/launch/engine/launch.json]
    user: "10001:10001"
    working_dir: /srv
    environment:
      # The image knows no user 10001, and its compilers need a home to write to.
      HOME: /srv/kernels
      USER: vigor
      # The order of nvidia-smi, and so of VIGOR_GPU_IDS.
      CUDA_DEVICE_ORDER: PCI_BUS_ID
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_OFFLINE: "1"
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - runs:/srv/runs:ro
      - weights:/srv/weights:ro
      - models:/srv/models:ro
      - kernels:/srv/kernels
      - launch-engine:/srv/launch/engine:ro
    networks: [engines]
    shm_size: 16g
    deploy: *gpus
    depends_on: *after-setup
    healthcheck:
      <<: *probe
      test: [CMD, python3, /srv/launch/engine/launcher.py, ready, /srv/launch/engine/launch.json]
      # The launcher restarts engines inside the container, and each start may compile for minutes.
      start_period: 30m
      retries: 180
    restart: unless-stopped

  allocator:
    <<: *unprivileged
    read_only: true
    build: {context: ., dockerfile: deploy/allocator.Dockerfile}
    entrypoint: [python3, /srv/launch/allocator/launcher.py, supervise, /srv/launch/allocator/launch.json]
    # It reads the model's config.json, and checks a folder of weights before an engine loads it.
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - runs:/srv/runs:ro
      - weights:/srv/weights:ro
      - models:/srv/models:ro
      - launch-allocator:/srv/launch/allocator:ro
    ports: ["127.0.0.1:${VIGOR_PUBLISHED_PORT:-8700}:8700"]
    networks: [outside, journal, grading, engines]
    depends_on:
      redis: {condition: service_healthy}
      verifier: {condition: service_healthy}
      engine: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8700/healthz')"]
    stop_grace_period: 30s
    restart: unless-stopped

  trainer:
    <<: *unprivileged
    build:
      <<: *trainer-image
      # Only broadcast.yml uses the engine's image.
      args: {<<: *extras, ENGINE_IMAGE: *engine-image}
    entrypoint: [python3, /srv/launch/trainer/launcher.py, supervise, /srv/launch/trainer/launch.json]
    environment:
      <<: *hub
      CUDA_DEVICE_ORDER: PCI_BUS_ID
      WANDB_API_KEY: ${WANDB_API_KEY:-}
    volumes:
      - ./configs:/srv/configs:ro
      - ${VIGOR_DATA:-./configs}:/srv/data:ro
      - runs:/srv/runs
      - weights:/srv/weights
      - models:/srv/models
      - launch-trainer:/srv/launch/trainer:ro
    networks: [outside]
    shm_size: 16g
    deploy: *gpus
    depends_on:
      allocator: {condition: service_healthy}
      agents: {condition: service_healthy}
    # On SIGTERM it saves the last finished step, and ends as soon as it has.
    stop_grace_period: ${VIGOR_STOP_GRACE:-10m}
    # Each restart resumes from the last checkpoint.
    restart: on-failure:5

networks:
  outside: {}
  # Internal networks have no route out, and each keeps its services from the others'.
  journal: {internal: true}
  grading: {internal: true}
  engines: {internal: true}

volumes:
  journal: {}
  runs: {}
  weights: {}
  models: {}
  kernels: {}
  launch-redis: {}
  launch-verifier: {}
  launch-agents: {}
  launch-engine: {}
  launch-allocator: {}
  launch-trainer: {}
