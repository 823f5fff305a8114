global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: allocator
    static_configs: [{targets: ["allocator:8700"]}]
  - job_name: verifier
    static_configs: [{targets: ["verifier:8701"]}]
  # It is down in a run that has no agent.
  - job_name: agents
    static_configs: [{targets: ["agents:8703"]}]
  - job_name: trainer
    static_configs: [{targets: ["trainer:8703"]}]
