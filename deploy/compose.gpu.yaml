# One model over two GPUs: docker compose -f deploy/compose.gpu.yaml up
name: lightshard

services:
  server:
    extends: {file: compose.cpu.yaml, service: server}
    image: lightshard:cuda
    build: {target: cuda}
    environment:
      NUM_SHARD: "2"
    shm_size: 1g  # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 2, capabilities: [gpu]}

volumes:
  models:
