global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: raincheck
    static_configs:
      - targets: ["store:9464"]
