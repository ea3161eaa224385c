global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: dts-stream
    # The name resolves to every TaskManager, and each shares its network with its Python workers.
    dns_sd_configs:
      - {names: [taskmanager], type: A, port: 9464}
