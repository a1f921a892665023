# One image for the head and for workers, with or without GPUs: torch's wheels bring the CUDA libraries.
# In the checkout: docker build --file clusters/Dockerfile --tag raygnn .
FROM python:3.11-slim

# KubeRay's health probes may call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /tmp/source/
COPY raygnn /tmp/source/raygnn
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /tmp/source/constraints.txt /tmp/source && rm -rf /tmp/source
COPY jobs /opt/raygnn/jobs

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
RUN raygnn precompile

# The image holds no token, and Ray does not start without one. Some clusters mount NVIDIA's driver at that path.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["raygnn", "--help"]
