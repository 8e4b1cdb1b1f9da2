# Two copies of a model behind Traefik: docker compose -f deploy/compose.replicas.yaml up
# For more, add a service here and its line in proxy/replicas.yaml.
name: lightshard

x-replica: &replica
  image: lightshard:cpu
  environment:
    MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
    HF_TOKEN: ${HF_TOKEN:-}
    API_KEY: ${API_KEY:-}
  # Each fits its threads and its cache to these, where it would otherwise take the whole machine.
  cpus: ${REPLICA_CPUS:-2}
  mem_limit: ${REPLICA_MEMORY:-4g}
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

services:
  replica-1:
    <<: *replica
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}

  replica-2:
    <<: *replica
    pull_policy: never  # the first builds the image

  proxy:
    image: traefik:v3.7
    ports: ["${LISTEN:-127.0.0.1:8080}:8080"]
    volumes: [./proxy:/etc/traefik:ro]
    user: "1000:1000"
    read_only: true
    stop_grace_period: 100s
    restart: unless-stopped
    depends_on: [replica-1, replica-2]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8080/proxy-health"]
      interval: 10s

volumes:
  models:
