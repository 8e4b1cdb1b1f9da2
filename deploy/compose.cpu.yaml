# docker compose -f deploy/compose.cpu.yaml up
name: lightshard

services:
  server:
    image: lightshard:cpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    environment:
      MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
      HF_TOKEN: ${HF_TOKEN:-}
      API_KEY: ${API_KEY:-}
    ports: ["${LISTEN:-127.0.0.1:8080}:80"]
    volumes: [models:/data]
    user: "1000:1000"
    read_only: true
    tmpfs: ["/tmp:exec"]
    stop_grace_period: 100s
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "curl -fsS http://127.0.0.1:$$PORT/health"]
      interval: 10s
      start_period: 30m

volumes:
  models:
