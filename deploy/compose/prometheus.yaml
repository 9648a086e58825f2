global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yaml]

scrape_configs:
  # The rules and dashboards expect routers and shards in one job.
  - job_name: shardbag
    static_configs:
      - targets: ["router:8080", "shard-0:8080", "shard-1:8080"]
