# MODEL=meta-llama/Llama-3.1-8B-Instruct docker compose -f docker/compose.yaml up
name: octavo

services:
  octavo:
    image: octavo
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    ports:
      - "8000:8000"
    environment:
      - HF_TOKEN
      - OCTAVO_API_KEY # with none, the server makes one and prints it once
    volumes:
      - models:/cache/models
      - kernels:/cache/kernels
    shm_size: 4gb # tensor-parallel ranks talk through /dev/shm, and Docker's default is 64 MB
    ulimits:
      memlock: -1 # the host tier is pinned memory
    init: true
    stop_grace_period: 1m # open requests drain
    restart: on-failure:3
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
  kernels:
