# Three images, built from the repository's root:
#   docker build -f docker/Dockerfile --target router|shard-cpu|shard-cuda .

# Any Debian or Ubuntu whose python3 is 3.11 or later. torch's CUDA wheels bring their own toolkit.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*


FROM python AS build
# Without a compiler, shardbag.native would quietly fall back to NumPy.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv
ENV PIP_NO_CACHE_DIR=1
# pip stays outside the environment that is shipped.
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/shardbag
COPY . /source

FROM build AS build-router
RUN /pip/bin/pip --python /opt/shardbag install '/source[tracing]'

FROM build AS build-cpu
# PyPI's torch is the CUDA build, which is several GB larger.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /pip/bin/pip --python /opt/shardbag install --extra-index-url "$TORCH_INDEX" '/source[cpu,parquet,s3,tracing]'

FROM build AS build-cuda
RUN /pip/bin/pip --python /opt/shardbag install '/source[cuda,parquet,s3,tracing]'


FROM python AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home shardbag
# Caches go under HOME, so /tmp is the only folder that must be writable.
ENV PATH=/opt/shardbag/bin:$PATH HOME=/tmp SHARDBAG_HOST=0.0.0.0
EXPOSE 50051 8080
ENTRYPOINT ["shardbag"]

FROM runtime AS shard-cuda
# Triton compiles its launcher when a shard starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/shardbag /opt/shardbag
# Some device plugins, such as GKE's, mount the driver here without telling the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
CMD ["shard"]

FROM runtime AS shard-cpu
COPY --from=build-cpu /opt/shardbag /opt/shardbag
USER 10001:10001
CMD ["shard"]

FROM runtime AS router
COPY --from=build-router /opt/shardbag /opt/shardbag
USER 10001:10001
CMD ["router"]
