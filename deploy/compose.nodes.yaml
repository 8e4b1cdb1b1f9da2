# One model split over two containers: docker compose -f deploy/compose.nodes.yaml up
name: lightshard

x-node: &node
  image: lightshard:cpu
  cpus: ${NODE_CPUS:-2}
  mem_limit: ${NODE_MEMORY:-4g}
  volumes: [models:/data]
  user: "1000:1000"
  read_only: true
  tmpfs: ["/tmp:exec"]
  stop_grace_period: 100s
  restart: unless-stopped

x-model: &model
  MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
  HF_TOKEN: ${HF_TOKEN:-}
  NUM_SHARD: "2"
  NNODES: "2"
  MASTER_ADDR: head-shards  # a name on the private network alone, so that the shards listen nowhere else
  STALL_TIMEOUT: ${STALL_TIMEOUT:-30}  # how long a cut network goes unnoticed

services:
  head:
    <<: *node
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    environment:
      <<: *model
      NODE_RANK: "0"
      API_KEY: ${API_KEY:-}
    ports: ["${LISTEN:-127.0.0.1:8080}:80"]
    networks:
      default:
      shards: {aliases: [head-shards]}
    healthcheck:
      test: [CMD-SHELL, "curl -fsS http://127.0.0.1:$$PORT/health"]
      interval: 10s
      start_period: 30m

  worker:
    <<: *node
    pull_policy: never  # the head builds the image
    environment:
      <<: *model
      NODE_RANK: "1"
      SHARD_UDS_PATH: /tmp/shard
    networks: [default, shards]  # the first for downloads
    healthcheck:
      test: [CMD, test, -S, /tmp/shard-1]  # made only once the model is loaded
      interval: 10s
      start_period: 30m

networks:
  shards: {internal: true}

volumes:
  models:
