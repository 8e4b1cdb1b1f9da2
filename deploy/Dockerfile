# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  -t lightshard:cpu  .
#   docker build -f deploy/Dockerfile --target cuda -t lightshard:cuda .

# Any Debian or Ubuntu whose python3 is 3.11 or later. System packages come from its own apt sources.
ARG BASE_IMAGE=debian:bookworm-slim

FROM $BASE_IMAGE AS runtime
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && python3 -m venv /opt/lightshard \
    && install -d -m 1777 /data /run/lightshard
# Only /data, /run/lightshard and /tmp are written to. torch asks for the user's name, which an arbitrary uid lacks.
ENV PATH=/opt/lightshard/bin:$PATH HF_HOME=/data HOME=/tmp USER=lightshard PORT=80 LIGHTSHARD_DEFAULT_PORT=80
# As in TGI's image there is no USER, since volumes made for that one belong to root, and no HEALTHCHECK, which
# could not know of a --port. The Compose files set both.
EXPOSE 80
ENTRYPOINT ["text-generation-launcher"]

# Triton needs the C compiler and Python's headers at run time too.
FROM runtime AS with-gcc
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

# A stage of its own, so that only a change of dependencies installs them again.
FROM runtime AS requirements
COPY pyproject.toml constraints.txt /pins/
RUN cd /pins && python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*sum(project['optional-dependencies'].values(), project['dependencies']), sep='\n')" > requirements.txt \
    && rm pyproject.toml

FROM with-gcc AS dependencies
# Where Python packages come from, as pip reads these.
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_TRUSTED_HOST
COPY --from=requirements /pins /opt/lightshard/pins
# Another build of torch, such as cu128 or cpu, as uv names them. It brings its own versions of Triton and CUDA.
ARG TORCH_BACKEND
RUN if [ -n "$TORCH_BACKEND" ]; then cd /opt/lightshard \
    && sed -i -E '/^(torch|torchvision|triton|nvidia-.*|cuda-.*)==/d' pins/constraints.txt \
    && pip install --no-cache-dir --target /tmp/uv uv \
    && /tmp/uv/bin/uv pip install --no-cache --python bin/python --torch-backend "$TORCH_BACKEND" \
      ${PIP_INDEX_URL:+--default-index "$PIP_INDEX_URL"} -c pins/constraints.txt \
      $(grep -E '^torch(vision)?[>=]' pins/requirements.txt) \
    && rm -r /tmp/uv; fi
# A read-only root cannot keep bytecode, so it is compiled now, on every core. Some packages hold files that do not parse.
RUN cd /opt/lightshard && pip install --no-cache-dir --no-compile -c pins/constraints.txt -r pins/requirements.txt \
    && { python -m compileall -qq -j 0 lib || true; }

FROM with-gcc AS lightshard
RUN apt-get update && apt-get install -y --no-install-recommends g++ cmake ninja-build
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_TRUSTED_HOST
COPY . /src
RUN PIP_CONSTRAINT=/src/constraints.txt pip install --no-cache-dir --no-deps --root /staged /src

FROM dependencies AS trimmed
COPY deploy/trim_torch.py /
RUN python /trim_torch.py

FROM runtime AS cpu
COPY --from=trimmed /opt/lightshard /opt/lightshard
COPY --from=lightshard /staged/opt/lightshard /opt/lightshard

FROM dependencies AS cuda
# GKE mounts the driver at /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/data/triton
COPY --from=lightshard /staged/opt/lightshard /opt/lightshard
