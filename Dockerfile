# docker build --target cpu -t llamasup .
# docker build --target cuda --build-arg CUDA_ARCHITECTURES=89 -t llamasup:cuda .
# The pinned server and the chat page are built into the image. See docs/beyond-one-machine.md.

ARG CUDA=13.0.1

FROM ubuntu:24.04 AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv
COPY . /source
RUN make -C /source wheel

FROM ubuntu:24.04 AS cpu-build
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv
COPY --from=wheel /source/dist /dist
RUN python3 -m venv /opt/llamasup && /opt/llamasup/bin/pip install --no-cache-dir /dist/*.whl
# Not tuned for the machine that builds the image: on x86-64 it needs AVX2, and no more.
RUN server=$(/opt/llamasup/bin/llamasup build --backend cpu -DGGML_NATIVE=OFF) \
    && cp -r "${server%/*}" /opt/llamasup/server

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS cuda-build
ARG CUDA_ARCHITECTURES="80;86;89;90"
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential ca-certificates git python3-venv
COPY --from=wheel /source/dist /dist
RUN python3 -m venv /opt/llamasup && /opt/llamasup/bin/pip install --no-cache-dir /dist/*.whl
RUN server=$(/opt/llamasup/bin/llamasup build --backend cuda -DGGML_NATIVE=OFF -DGGML_CUDA_NCCL=OFF \
        "-DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}") \
    && cp -r "${server%/*}" /opt/llamasup/server

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 10001 llamasup
COPY --from=cuda-build /opt/llamasup /opt/llamasup
ENV PATH=/opt/llamasup/bin:$PATH LLAMASUP_SERVER=/opt/llamasup/server/llama-server
USER 10001
EXPOSE 8080
ENTRYPOINT ["llamasup"]
CMD ["serve", "/models", "--host", "0.0.0.0"]

# Last, so that it is the default.
FROM ubuntu:24.04 AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 10001 llamasup
COPY --from=cpu-build /opt/llamasup /opt/llamasup
ENV PATH=/opt/llamasup/bin:$PATH LLAMASUP_SERVER=/opt/llamasup/server/llama-server
USER 10001
EXPOSE 8080
ENTRYPOINT ["llamasup"]
CMD ["serve", "/models", "--host", "0.0.0.0"]
