"""Run a pipeline on Dataflow, or with `--dry_run` only build its job."""

import re
from importlib.util import find_spec
from typing import Any

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)

from dts_stream.errors import DtsError


def prepare(options: PipelineOptions) -> None:
    """Check the options and add our defaults.

    Beam would look up a missing region or bucket through Google's services, so both are required.
    """
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    needed = {
        "--project": cloud.project,
        "--region": cloud.region,
        "--temp_location": cloud.temp_location,
        "--sdk_container_image": workers.sdk_container_image,
    }
    if absent := [name for name, value in needed.items() if not value]:
        raise DtsError(f"Dataflow needs {', '.join(absent)}; see docs/beam.md")
    if not re.fullmatch(r"gs://[a-z0-9][-_a-z0-9.]+[a-z0-9]/.*", cloud.temp_location):
        raise DtsError(f"--temp_location is {cloud.temp_location}, not like gs://BUCKET/tmp")
    if cloud.update and options.view_as(TestOptions).dry_run:
        raise DtsError("--update asks Dataflow for the running job, so it cannot be a --dry_run")
    if not (find_spec("google.cloud") and find_spec("google.cloud.dataflow")):
        raise DtsError("Dataflow needs the gcp extra: run pip install '.[gcp]' in the checkout")
    options.view_as(SetupOptions).sdk_location = "container"
    if any(each.startswith("worker_accelerator=") for each in cloud.dataflow_service_options or ()):
        # By default each core gets a process, and each process would put a model on the GPU.
        options.view_as(DebugOptions).add_experiment("no_use_multiple_sdk_containers")
        workers.disk_size_gb = workers.disk_size_gb or 100  # the CUDA image outgrows the default


def describe(job: Any) -> str:
    """The job as JSON, with the workers' settings, which Beam adds only when it submits."""
    from apache_beam.runners.dataflow.internal import apiclient

    version = apiclient._FNAPI_ENVIRONMENT_MAJOR_VERSION
    environment = apiclient.Environment([], job.options, version, "", job.proto_pipeline)
    job.proto.environment = environment.proto
    return job.json()
