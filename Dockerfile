# The image for `tunewell cluster create --image`. PyPI's torch brings its own CUDA libraries.
FROM python:3.12-slim

# KubeRay probes a node's health with wget. GCC builds the fast paths, and Triton's launchers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /opt/tunewell/
COPY src /opt/tunewell/src
RUN pip install --no-cache-dir 'ray[default]==2.61.0' \
    '/opt/tunewell[cuda,datasets,deepspeed,mlflow,qlora,ray,tensorboard,wandb]'
# Where GKE mounts the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
