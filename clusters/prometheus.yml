# Run this on the head: prometheus --config.file clusters/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 5s
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: /etc/prometheus/ray_auth_token  # a copy of ~/.ray/auth_token
    file_sd_configs:
      # Ray keeps its nodes' addresses here. With RAY_TMPDIR set, it is that folder instead of /tmp.
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
        refresh_interval: 5s
