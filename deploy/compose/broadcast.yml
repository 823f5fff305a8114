# For `engine.transport = "broadcast"`: the trainer gets the engines' NCCL, and joins their network.
services:
  setup:
    environment:
      VIGOR_CAN_BROADCAST: "1"

  trainer:
    build: {target: broadcast}
    # Compose would otherwise keep an image that it built without this file, or for another engine.
    pull_policy: build
    networks: [engines]
