# No GPU: the built-in engine, and the demo's task.
services:
  model:
    command: [fetch, "${VIGOR_CONFIG:-configs/quickstart.toml}", --link, /srv/models/policy]

  engine:
    image: !reset null
    build: {context: ., dockerfile: deploy/trainer.Dockerfile}
    init: true
    command: [serve, engine, --model=/srv/models/policy, --port=8000]
    environment: !override
      VIGOR_HOST: 0.0.0.0
      VIGOR_ALLOW_ANONYMOUS: "true"
      HF_HUB_OFFLINE: "1"
    deploy: !reset null

  trainer:
    command:
      - train
      - ${VIGOR_CONFIG:-configs/quickstart.toml}
      - --allocator.url=http://allocator:8700
      - --engine.weights_dir=/srv/weights
      - --logging.metrics_host=0.0.0.0
      - --logging.metrics_port=8703
    deploy: !reset null
