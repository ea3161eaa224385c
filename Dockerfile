# docker build -t dts-stream .                              the command and Beam worker, for CPUs
# docker build -t dts-stream:cuda --build-arg TORCH=cuda .  the same, for NVIDIA GPUs
# docker build -t dts-stream:client --target flink-client . adds Java, to submit jobs to Flink
# docker build -t dts-stream:reports --target reports .     adds Matplotlib, for reports and plots

FROM apache/beam_python3.11_sdk:2.77.0 AS beam

FROM python:3.11-slim-bookworm AS base
# `cuda` takes PyTorch's usual build, which brings its CUDA libraries. `cu126` or the like pins one.
ARG TORCH=cpu
ARG EXTRAS="avro aws gcp protobuf"
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_SYSTEM_PYTHON=1
WORKDIR /src
COPY pyproject.toml ./
# hadolint ignore=SC2046,SC2086
RUN pip install uv==0.14.0 \
    && if [ "$TORCH" != cuda ]; then export UV_TORCH_BACKEND="$TORCH"; fi \
    && echo matplotlib > left-out.txt \
    && uv pip install --requirements pyproject.toml --excludes left-out.txt \
        $(for extra in $EXTRAS; do echo "--extra=$extra"; done) \
    && pip uninstall --yes uv
COPY README.md LICENSE ./
COPY dts_stream dts_stream
RUN pip install --no-deps .
COPY --from=beam /opt/apache/beam/boot /opt/apache/beam/boot
COPY --chmod=755 deploy/entrypoint.sh /usr/local/bin/entrypoint
RUN useradd --uid 10001 --no-create-home --home-dir /tmp dts
# Dataflow and GKE mount the NVIDIA driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1 HOME=/tmp
# Beam's boot writes to the working directory, which Python would otherwise import from.
ENV PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1
WORKDIR /tmp
ENTRYPOINT ["entrypoint"]
CMD ["--help"]

FROM base AS jars
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends maven \
    && rm -rf /var/lib/apt/lists/* \
    && XDG_CACHE_HOME=/opt/cache python -m dts_stream.jvm.flink

FROM base AS flink-client
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends openjdk-17-jre-headless \
    && rm -rf /var/lib/apt/lists/*
COPY --from=jars /opt/cache/dts-stream /opt/cache/dts-stream
ENV XDG_CACHE_HOME=/opt/cache
USER 10001

FROM base AS reports
RUN pip install --requirement /src/left-out.txt
USER 10001

FROM base AS worker
USER 10001
