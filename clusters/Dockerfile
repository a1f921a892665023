# One image for the head and for workers, with or without GPUs: torch's wheels bring the CUDA libraries.
# The host needs NVIDIA's driver 580 or later, since they are CUDA 13's.
# In the checkout: docker build --file clusters/Dockerfile --tag raygnn .
FROM python:3.11-slim

# KubeRay's health probes may call wget. Triton compiles a launcher in C for each kernel, on the node that runs it.
RUN apt-get update && apt-get install --yes --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /tmp/source/
COPY raygnn /tmp/source/raygnn
# Optional extras, such as serve,text
ARG EXTRAS=
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /tmp/source/constraints.txt "/tmp/source${EXTRAS:+[$EXTRAS]}" && rm -rf /tmp/source
COPY jobs /opt/raygnn/jobs

# Debian's login shells, in which KubeRay may start Ray, set PATH anew.
RUN echo 'PATH=/usr/local/nvidia/bin:$PATH' >/etc/profile.d/nvidia.sh

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
RUN raygnn precompile

# The image holds no token, and Ray does not start without one.
# GKE mounts the driver's tools and libraries in /usr/local/nvidia, and leaves it to the image to put them on its paths.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
CMD ["raygnn", "--help"]
