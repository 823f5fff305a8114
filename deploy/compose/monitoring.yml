# Prometheus with the alerts, and Grafana with the dashboard on http://127.0.0.1:3000.
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/srv/monitoring/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring:/srv/monitoring:ro
      - metrics:/prometheus
    networks: [outside, grading]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/vigor.json
    volumes:
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro
    ports: ["127.0.0.1:3000:3000"]
    networks: [outside]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
    restart: unless-stopped

volumes:
  metrics: {}
