# One image for Dataflow's workers and the Flex Template launcher; see docs/beam.md.
# docker build -t IMAGE --build-arg BASE=dts-stream:cuda deploy/dataflow
ARG BASE=dts-stream:latest

# hadolint ignore=DL3007
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS launcher

# hadolint ignore=DL3006
FROM ${BASE}
# Dataflow mounts its log and staging folders for root only.
# hadolint ignore=DL3002
USER 0
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
COPY main.py /template/main.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/main.py
ENTRYPOINT ["/opt/apache/beam/boot"]
CMD []
