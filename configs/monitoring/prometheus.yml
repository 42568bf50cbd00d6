# Scrapes a server that has metrics_bind = "127.0.0.1:9464".
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tempoact
    static_configs:
      - targets: ["127.0.0.1:9464"]
