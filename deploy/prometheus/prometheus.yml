global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: hybridrec
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["worker:6066", "worker-2:6066"]
