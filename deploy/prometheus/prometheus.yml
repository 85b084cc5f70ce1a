# prometheus --config.file=deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: rankguard
    static_configs:
      # One target for each job: the host of its controller, and its --metrics_port.
      # To scrape from another host, start the job with --metrics_addr too.
      - targets: ["127.0.0.1:9118"]
