# docker build --target cuda -t nybble:0.1.0-cuda .
# docker build --target cpu -t nybble:0.1.0-cpu .
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/nybble
ENV PATH=/opt/nybble/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PIP_NO_CACHE_DIR=1

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

# Any user may run the image. It writes only to /tmp and /cache. torch needs USER where the UID has no account.
FROM python AS runtime
RUN mkdir -m 1777 /cache
ENV HOME=/tmp USER=nybble HF_HOME=/cache/huggingface NYBBLE_CACHE_DIR=/cache/nybble NYBBLE_HOST=::
EXPOSE 8000
ENTRYPOINT ["nybble"]
CMD ["--help"]

# nybble depends on Triton, so this image has it too, and uses it only with TRITON_INTERPRET=1.
FROM runtime AS cpu
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "${TORCH_INDEX}" "${TORCH}"
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels pip install /wheels/*.whl
USER 10001:10001

# torch brings the CUDA libraries and pins the version of Triton. The container runtime brings the driver.
FROM runtime AS cuda
ARG TORCH=torch==2.13.0
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install "${TORCH}"
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels pip install /wheels/*.whl
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
