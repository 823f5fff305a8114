# Build the images from deploy/*.Dockerfile, and push them where the cluster can pull them.
image:
  # Goes before vigor-allocator, vigor-verifier, vigor-agents and vigor-trainer. End it with a slash.
  prefix: ""
  # Default: the chart's appVersion.
  tag: ""
  pullSecrets: []

secret:
  # Default: random, and kept across upgrades.
  apiKey: ""
  # For gated models.
  hfToken: ""
  judgeApiKey: ""
  # A Secret of your own in place of the chart's. Keys: api-key, redis-url, redis-password for the
  # bundled Redis, and optionally hf-token and judge-api-key.
  existing: ""

redis:
  # A Redis of your own in place of the bundled one: redis://:password@host:6379/0, or
  # redis+sentinel://:password@first:26379,second:26379/NAME.
  externalUrl: ""
  bundled: true
  image: redis:8.2-alpine
  storage: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 500m, memory: 6Gi}
  scheduling: {}

# Runs, published weights and the model cache. Every node must be able to mount it at once,
# and user or group 10001 must be able to write to it.
sharedVolume:
  existingClaim: ""
  size: 500Gi
  storageClass: ""

allocator:
  autoscaling: {minReplicas: 2, maxReplicas: 6, cpuPercent: 70}
  # Flags of `vigor serve allocator`, such as --no-lookahead.
  args: []
  # More variables, volumes and mounts, written as in a pod's spec. Each part but Redis takes them.
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # Each `scheduling` takes nodeSelector, tolerations, affinity and priorityClassName.
  scheduling: {}

verifier:
  autoscaling: {minReplicas: 2, maxReplicas: 16, cpuPercent: 70}
  # Unless the config has verifier.workers.
  workers: 4
  # An OpenAI-compatible server that scores rubrics. Default: the config's [judge].
  judge: {url: "", model: ""}
  # Such as gvisor. Code tasks need Landlock, and are refused under a runtime that lacks it.
  runtimeClassName: ""
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "4", memory: 4Gi}
    limits: {memory: 12Gi}
  scheduling: {}

# Only for a config with an [agent]. Give the agent's code in trainer.files, or in the image.
agents:
  autoscaling: {minReplicas: 2, maxReplicas: 16, cpuPercent: 70}
  # Unless the config has agent.workers.
  workers: 2
  # In place of vigor-agents, such as one that has the agent's packages.
  image: ""
  # Such as gvisor, for tools that the model steers.
  runtimeClassName: ""
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "2", memory: 4Gi}
  scheduling: {}

# The engines follow [engine] of trainer.config. The first four values here fill in what that leaves
# open, and one that contradicts it is refused.
engine:
  # vllm or sglang. Default: vllm.
  kind: null
  # Default: 2. With 0, add engines of your own through allocator.args or POST /v1/engines.
  replicas: null
  # For each replica, in tensor parallel. Default: 1.
  gpus: null
  # Default: the model's.
  contextLength: null
  # These two are only for engines without the trainer. With a rank, they take LoRA adapters.
  model: Qwen/Qwen3-0.6B
  loraRank: 0
  images:
    vllm: vllm/vllm-openai:v0.32.0
    sglang: lmsysorg/sglang:v0.5.23
  # The makers' images are built to run as root. If one fails without, set this, and give the
  # namespace the baseline Pod Security profile.
  runAsRoot: false
  # Such as nvidia, where that is not the default runtime.
  runtimeClassName: ""
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
  scheduling: {}

trainer:
  enabled: true
  nodes: 1
  # On each node. Default: the config's trainer.processes, spread over the nodes, or else 1.
  gpus: null
  # In place of vigor-trainer, such as its `broadcast` target.
  image: ""
  runtimeClassName: ""
  # Failures before the Job gives up. An eviction costs one for each node but the evicted one.
  backoffLimit: 30
  # Time to save the last finished step after SIGTERM. The pod ends as soon as it has.
  stopGraceSeconds: 600
  # Overrides of the config, such as --run.steps=200. The other parts follow them too.
  args: []
  # Small files to lie beside the config, such as --set-file 'trainer.files.reward\.py=reward.py'.
  files: {}
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: "4", memory: 32Gi}
  scheduling: {}
  # Give your own with --set-file trainer.config=my.toml. Relative paths are on the shared volume.
  config: |
    [run]
    dir = "runs/gsm8k"
    epochs = 1

    [model]
    name = "Qwen/Qwen3-0.6B"

    [data]
    train = "hf:openai/gsm8k:main:train"
    eval = "hf:openai/gsm8k:main:test"
    instruction = 'Reason step by step, and put your final answer in \boxed{}.'
    chat_template_kwargs = { enable_thinking = false }
    max_prompt_tokens = 512

    [batch]
    prompts = 64

    [strategy]
    name = "vigor"

    [sampling]
    max_tokens = 512

    [optimizer]
    lr = 1e-6

    [trainer]
    micro_batch_tokens = 4096
    activation_checkpointing = true

    [eval]
    every = 20
    temperature = 0

networkPolicy:
  enabled: true
  # Who may call the allocator, beside the trainer. Default: every pod of this namespace.
  clients:
    - podSelector: {}
  # Where the verifier may reach its judge. Default: any address, on the port of the judge's URL.
  judge: []
  # Who may scrape the metrics.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:
  enabled: false
  labels: {}
