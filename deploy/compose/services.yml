# No trainer: another RL stack calls the allocator. Name this file after sglang.yml or cpu.yml.
# The stack saves its weights under VIGOR_WEIGHTS, an absolute path that the engine sees unchanged.
x-weights: &weights
  - type: bind
    source: ${VIGOR_WEIGHTS:-/tmp/vigor-weights}
    target: ${VIGOR_WEIGHTS:-/tmp/vigor-weights}
    read_only: true
    # Docker would create it as root, and the stack could not write there.
    bind: {create_host_path: false}

services:
  trainer:
    profiles: [unused]

  agents:
    profiles: [unused]

  setup:
    environment:
      VIGOR_NO_TRAINER: "1"
      VIGOR_MODEL: ${VIGOR_MODEL:-Qwen/Qwen3-0.6B}
      VIGOR_LORA_RANK: ${VIGOR_LORA_RANK:-}
      # The other stack needs room on this node too.
      VIGOR_GPUS: ${VIGOR_GPUS:-1}
      VIGOR_ENGINE_MEMORY: ${VIGOR_ENGINE_MEMORY:-0.35}

  engine:
    # The weights belong to a user of the host, and often only that user may read them.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    environment: {HOME: /root, USER: root}
    volumes: *weights

  allocator:
    volumes: *weights
