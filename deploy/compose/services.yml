# No trainer: another RL stack calls the allocator. Name this file after sglang.yml or cpu.yml.
# The stack saves its weights under VIGOR_WEIGHTS, an absolute path that the engine sees unchanged.
x-weights: &weights
  - models:/srv/models:ro
  - ${VIGOR_WEIGHTS:-/tmp/vigor-weights}:${VIGOR_WEIGHTS:-/tmp/vigor-weights}:ro

services:
  trainer:
    profiles: [unused]

  model:
    command: [fetch, "${VIGOR_MODEL:-Qwen/Qwen3-0.6B}", --link, /srv/models/policy]

  engine:
    volumes: *weights

  allocator:
    volumes: *weights
