# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  -t lightshard:cpu  .
#   docker build -f deploy/Dockerfile --target cuda -t lightshard:cuda .

FROM python:3.12-slim-bookworm AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ make && pip install --no-cache-dir uv
RUN python -m venv /opt/lightshard
ENV VIRTUAL_ENV=/opt/lightshard UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

# torch has a layer of its own, so that a change of source does not fetch it again.
FROM tools AS build-cpu
RUN uv pip install --torch-backend cpu torch
COPY . /src
RUN uv pip install --torch-backend cpu "/src[otlp,transformers]"

FROM tools AS build-cuda
ARG TORCH_BACKEND=cu128
RUN uv pip install --torch-backend "$TORCH_BACKEND" torch
COPY . /src
RUN uv pip install --torch-backend "$TORCH_BACKEND" "/src[otlp,transformers]"

FROM python:3.12-slim-bookworm AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
# Only these and /tmp are written to, by whichever user the container is given.
RUN install -d -m 1777 /data /run/lightshard
ENV PATH=/opt/lightshard/bin:$PATH
# torch asks for the user's name, which an arbitrary uid does not have.
ENV HF_HOME=/data HOME=/tmp USER=lightshard PORT=80
# As in TGI's image there is no USER, since volumes made for that one belong to root, and no HEALTHCHECK, which
# could not know of a --port. The Compose files set both.
EXPOSE 80
ENTRYPOINT ["text-generation-launcher"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/lightshard /opt/lightshard

FROM runtime AS cuda
# Triton compiles a small C launcher for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/lightshard /opt/lightshard
