# TGI's own router over our shards: docker compose -f deploy/compose.tgi-router.yaml up
name: lightshard

x-lightshard: &lightshard
  image: lightshard:cpu
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  environment:
    MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [models:/data, shared:/run/lightshard]
  user: "1000:1000"
  read_only: true
  tmpfs: ["/tmp:exec"]

services:
  # Runs once, and writes the tokenizer in a form that the router reads for every model.
  tokenizer:
    <<: *lightshard
    entrypoint: [text-generation-server]
    command: [export-tokenizer, "${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}", /run/lightshard/tokenizer]
    healthcheck: {disable: true}

  shards:
    <<: *lightshard
    command: [--router, none, --shard-uds-path, /run/lightshard/shard]
    restart: unless-stopped
    healthcheck:
      test: [CMD, test, -S, /run/lightshard/shard-0]  # made only once the model is loaded
      interval: 10s
      start_period: 30m

  # It runs as root, which lets it open a socket that is closed to every user but the shards'.
  router:
    image: ghcr.io/huggingface/text-generation-inference:3.3.7
    entrypoint: [text-generation-router]
    command:
      - --master-shard-uds-path=/run/lightshard/shard-0
      - --tokenizer-name=/run/lightshard/tokenizer
      - --usage-stats=off
    environment:
      HOSTNAME: 0.0.0.0
      PORT: "80"
      API_KEY:  # passed on only if set, since this router takes an empty one for a key
    ports: ["${LISTEN:-127.0.0.1:8080}:80"]
    volumes: [shared:/run/lightshard]
    restart: unless-stopped
    depends_on:
      tokenizer: {condition: service_completed_successfully}
      shards: {condition: service_healthy, restart: true}
    healthcheck:
      test: [CMD-SHELL, "curl -fsS http://127.0.0.1:$$PORT/health"]
      interval: 10s
      start_period: 1m

volumes:
  models:
  shared:
