# docker build -t moerl .                  the pinned requirements, which are all that the default back end needs
# docker build -t moerl-te --target te .   with Transformer Engine and NVIDIA's apex, for model.backend=te
ARG CUDA=13.0.2

# No CUDA toolkit: torch brings its own libraries, and Transformer Engine would prefer a toolkit's to those.
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04 AS system
# Triton needs the compiler and Python's headers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates g++ git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

FROM system AS pinned
COPY requirements/dev.txt /opt/moerl/requirements/
RUN python3 -m venv /opt/venv && pip install --no-deps --requirement /opt/moerl/requirements/dev.txt

# This toolkit's CUDA must be the pinned torch's, or apex refuses to build.
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS compiled
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++ git python3-dev python3-venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
COPY --from=pinned /opt/venv /opt/venv
COPY requirements/te.txt /tmp/
# 9.0 is the H100. Each compiler job takes about 4 GiB of RAM.
ARG TORCH_CUDA_ARCH_LIST=9.0
ARG MAX_JOBS=4
ARG APEX_REVISION=26.09
# Transformer Engine's bindings come last: they are compiled, with the others' tools and headers.
RUN grep -v '^transformer-engine-torch==' /tmp/te.txt > /tmp/wheels.txt \
    && pip install --no-deps --requirement /tmp/wheels.txt \
    && NVTE_BUILD_USE_NVIDIA_WHEELS=1 NVTE_PYTORCH_FORCE_BUILD=TRUE \
       pip install --no-deps --no-build-isolation --requirement /tmp/te.txt
# `apex` on PyPI is another project.
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 \
    pip install --no-deps --no-build-isolation "git+https://github.com/NVIDIA/apex@$APEX_REVISION"

FROM system AS te
COPY --from=compiled /opt/venv /opt/venv
COPY . /opt/moerl
WORKDIR /opt/moerl
RUN pip install --no-deps --editable . && moerl --help \
    && python -c "import moerl.runtime.vendors; moerl.runtime.vendors.load(); import amp_C, moerl.backend.trainer"

# Last, so that a build without --target gives this one.
FROM pinned AS default
COPY . /opt/moerl
WORKDIR /opt/moerl
RUN pip install --no-deps --editable . && moerl --help && python -c "import moerl.backend.trainer"
