# make image [TARGET=cpu|vulkan|cuda] [ARGS="--build-arg CUDA_ARCHITECTURES=89"]
# Each image installs the wheels of `make wheels`. See docs/beyond-one-machine.md.
# To use wheels that are built already, add `--build-context server-wheel=dist`, and so on.

ARG CUDA=13.0.1

FROM ubuntu:24.04 AS server-build
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv
COPY . /source
RUN make -C /source wheels

FROM ubuntu:24.04 AS vulkan-build
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv glslc libvulkan-dev spirv-headers
COPY . /source
RUN make -C /source wheels ARGS=vulkan

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS cuda-build
# By default, these are the wheel's: from the T4 (75) to the RTX 50 series (120).
ARG CUDA_ARCHITECTURES
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv
COPY . /source
RUN make -C /source wheels \
    ARGS="cuda ${CUDA_ARCHITECTURES:+'-DCMAKE_CUDA_ARCHITECTURES=$CUDA_ARCHITECTURES'}"

FROM scratch AS server-wheel
COPY --from=server-build /source/dist /

FROM scratch AS vulkan-wheel
COPY --from=vulkan-build /source/dist /

FROM scratch AS cuda-wheel
COPY --from=cuda-build /source/dist /

FROM ubuntu:24.04 AS base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 10001 llamasup
RUN --mount=from=server-wheel,target=/dist python3 -m venv /opt/llamasup \
    && /opt/llamasup/bin/pip install --no-cache-dir /dist/llamasup-*.whl
ENV PATH=/opt/llamasup/bin:$PATH
EXPOSE 8080
ENTRYPOINT ["llamasup"]
# It refuses to start without a key: pass LLAMA_API_KEY, or name keys in /models/llamasup.toml.
CMD ["serve", "/models", "--host", "0.0.0.0"]

FROM base AS vulkan
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=vulkan-wheel,target=/dist pip install --no-cache-dir /dist/llamasup_vulkan-*.whl
USER 10001

FROM base AS cuda
RUN --mount=from=cuda-wheel,target=/dist pip install --no-cache-dir /dist/llamasup_cuda-*.whl
# By these, NVIDIA's container runtime knows to add the driver's libraries.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

# Last, so that it is the default.
FROM base AS cpu
USER 10001
