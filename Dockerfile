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
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ ninja-build python3-dev
COPY deploy/image/build.lock /
RUN pip install --require-hashes --requirement /build.lock
COPY . /source
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheels /source

# Any user may run the image. It writes only to /tmp and /cache. torch needs USER where the UID has no account.
FROM python AS runtime
RUN mkdir -m 1777 /cache
COPY deploy/image/runtime.lock /opt/nybble/
ENV HOME=/tmp USER=nybble HF_HOME=/cache/huggingface NYBBLE_CACHE_DIR=/cache/nybble NYBBLE_HOST=::
EXPOSE 8000
ENTRYPOINT ["nybble"]
CMD ["--help"]

# nybble depends on Triton, so this image has it too, and uses it only with TRITON_INTERPRET=1.
FROM runtime AS cpu
# The lock's torch is the CUDA build. Take all but that and its libraries, and then the CPU build of that version.
RUN sed -E '/^(torch==|nvidia-|cuda-)/,/[^\\]$/d' /opt/nybble/runtime.lock \
    | pip install --require-hashes --no-deps --requirement /dev/stdin
ARG TORCH
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "${TORCH_INDEX}" "${TORCH:-$(grep -o '^torch==[0-9.]*' /opt/nybble/runtime.lock)}"
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl && pip check
USER 10001:10001

# torch brings the CUDA libraries and pins the version of Triton. The container runtime brings the driver.
FROM runtime AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH
RUN pip install --require-hashes --no-deps --requirement /opt/nybble/runtime.lock \
    && if [ -n "${TORCH:-}" ]; then pip install "${TORCH}"; fi
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl && pip check
# GKE mounts the driver under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
