# No trainer and no engine: another RL stack brings both. List its engines in VIGOR_ENGINE, or add
# them with POST /v1/engines. Those on this machine are at host.docker.internal.
services:
  trainer:
    profiles: [unused]

  model:
    profiles: [unused]

  engine:
    profiles: [unused]

  allocator:
    environment:
      VIGOR_ENGINE: ${VIGOR_ENGINE:-}
      VIGOR_VOCAB_SIZE: ${VIGOR_VOCAB_SIZE:-}
    volumes: !reset []
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: !override
      redis: {condition: service_healthy}
      verifier: {condition: service_healthy}
