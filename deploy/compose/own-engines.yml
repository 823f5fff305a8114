# No trainer and no engine: another RL stack brings both. List its engines in VIGOR_ENGINE, or add
# them with POST /v1/engines. Those on this machine are at host.docker.internal, and must listen on
# the address of Docker's bridge: a container cannot reach the host's loopback.
services:
  trainer:
    profiles: [unused]

  agents:
    profiles: [unused]

  engine:
    profiles: [unused]

  setup:
    build: {context: ., dockerfile: deploy/allocator.Dockerfile}
    # A name of its own, or the other variants would take this image for the trainer's.
    image: vigor-setup-without-trainer
    pull_policy: never
    environment:
      VIGOR_NO_TRAINER: "1"
      VIGOR_NO_ENGINE: "1"
    deploy: !reset null

  allocator:
    environment:
      VIGOR_ENGINE: ${VIGOR_ENGINE:-}
      VIGOR_VOCAB_SIZE: ${VIGOR_VOCAB_SIZE:-}
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: !override
      redis: {condition: service_healthy}
      verifier: {condition: service_healthy}
