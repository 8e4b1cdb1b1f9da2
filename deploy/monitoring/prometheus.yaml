scrape_configs:
  - job_name: lightshard
    scrape_interval: 5s
    static_configs:
      - targets: ["server:80"]
