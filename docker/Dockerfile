# Build from the repository root: docker build -f docker/Dockerfile -t octavo .
# torch's wheels carry the CUDA libraries, and the NVIDIA runtime mounts the host's driver.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

# Triton compiles its launchers with the system's C compiler at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the image, so it has a layer that outlives changes to the source.
WORKDIR /src
COPY constraints.txt .
# By default it is built for CUDA 13. TORCH_BUILD=cu126 takes PyTorch's build for CUDA 12, for drivers before 580.
ARG TORCH_BUILD=
RUN pip install --no-cache-dir --constraint constraints.txt \
    ${TORCH_BUILD:+--extra-index-url "https://download.pytorch.org/whl/$TORCH_BUILD"} \
    "$(grep '^torch==' constraints.txt)${TORCH_BUILD:++$TORCH_BUILD}"
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home --uid 10001 octavo \
    && install -d -o octavo -g octavo /cache/models /cache/kernels
USER 10001
WORKDIR /home/octavo
VOLUME ["/cache/models", "/cache/kernels"]

# GKE mounts the driver in a folder of which the linker's cache knows nothing. Triton looks in that cache and then
# in LD_LIBRARY_PATH, so this serves it too, where TRITON_LIBCUDA_PATH would hide a driver that is elsewhere.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HF_HOME=/cache/models \
    TRITON_CACHE_DIR=/cache/kernels/triton \
    NUMBA_CACHE_DIR=/cache/kernels/numba \
    PYTHONUNBUFFERED=1 \
    OCTAVO_HOST=0.0.0.0
EXPOSE 8000

# The first start downloads the weights.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('OCTAVO_PORT', 8000))); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["octavo", "serve"]
