# docker build -t moerl .
# One environment: the pinned requirements, with Transformer Engine and NVIDIA's apex compiled against their torch.
# The base's CUDA must be the pinned torch's, or apex refuses to build.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

COPY requirements/dev.txt /opt/moerl/requirements/
RUN pip install --no-deps --requirement /opt/moerl/requirements/dev.txt && pip install --no-deps wheel pybind11

# 9.0 is the H100. Each compiler job takes about 4 GiB of RAM.
ARG TORCH_CUDA_ARCH_LIST=9.0
ARG MAX_JOBS=4
ARG TRANSFORMER_ENGINE_VERSION=2.21.0
ARG APEX_REVISION=master

# Transformer Engine takes cuDNN and NCCL from torch's own wheels, so that one process never loads two of either.
ENV CUDNN_PATH=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn
ENV NCCL_HOME=/opt/venv/lib/python3.12/site-packages/nvidia/nccl
RUN grep -E '^(torch|triton|numpy|nvidia-)' /opt/moerl/requirements/dev.txt > /tmp/pins.txt \
    && CPATH=$CUDNN_PATH/include:$NCCL_HOME/include NVTE_PYTORCH_FORCE_BUILD=TRUE \
       pip install --no-build-isolation --constraint /tmp/pins.txt \
       "transformer-engine[pytorch,core-cu13]==$TRANSFORMER_ENGINE_VERSION"

# `apex` on PyPI is another project.
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 \
    pip install --no-build-isolation --no-deps "git+https://github.com/NVIDIA/apex@$APEX_REVISION"

COPY . /opt/moerl
RUN pip install --no-deps --editable /opt/moerl && python -c "import torch, amp_C" && moerl --help
WORKDIR /opt/moerl
