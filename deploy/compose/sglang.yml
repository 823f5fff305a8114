# SGLang in place of vLLM.
services:
  setup:
    environment:
      VIGOR_ENGINE_KIND: sglang

  engine:
    image: &engine-image lmsysorg/sglang:v0.5.23
    # This image is built to run as root, which needs one capability to read the trainer's files.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    environment: {HOME: /root, USER: root}
    volumes: ["sglang-kernels:/root/.cache"]

  trainer:
    build:
      args: {ENGINE_IMAGE: *engine-image}

volumes:
  sglang-kernels: {}
