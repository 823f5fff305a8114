apiVersion: 1
providers:
  - {name: vigor, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
