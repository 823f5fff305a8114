# No GPU: the built-in engine, and the demo's task.
services:
  setup:
    environment:
      VIGOR_ENGINE_KIND: builtin
      VIGOR_CONFIG: ${VIGOR_CONFIG:-configs/quickstart.toml}
    deploy: !reset null

  engine:
    image: !reset null
    build: {context: ., dockerfile: deploy/trainer.Dockerfile}
    deploy: !reset null

  trainer:
    deploy: !reset null
