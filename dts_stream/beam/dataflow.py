"""Run a pipeline on Dataflow, or with `--dry_run` only build its job."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from msgspec import Struct, structs

from dts_stream.config import Config
from dts_stream.config.secret import Secret
from dts_stream.errors import DtsError
from dts_stream.fleet.catalogue import model_paths

log = logging.getLogger(__name__)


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
    if options.view_as(StandardOptions).streaming:
        _keep_workers(cloud, workers)
    if _has_gpu(options):
        # By default each core gets a process, and each process would put a model on the GPU.
        options.view_as(DebugOptions).add_experiment("no_use_multiple_sdk_containers")
        workers.disk_size_gb = workers.disk_size_gb or 100  # the CUDA image outgrows the default
        # The default driver may be older than the CUDA of PyTorch's usual build.
        cloud.dataflow_service_options = [
            re.sub(r"(install-nvidia-driver)(?=;|$)", r"\1:latest", each)
            for each in cloud.dataflow_service_options or ()
        ]


def _keep_workers(cloud: GoogleCloudOptions, workers: WorkerOptions) -> None:
    """The readers report no backlog, so autoscaling would take a busy job for an idle one."""
    if not (workers.autoscaling_algorithm or workers.max_num_workers):
        workers.autoscaling_algorithm = "NONE"
    given = cloud.dataflow_service_options or []
    has_floor = any(each.startswith("min_num_workers=") for each in given)
    if workers.autoscaling_algorithm != "NONE" and workers.num_workers and not has_floor:
        cloud.dataflow_service_options = [*given, f"min_num_workers={workers.num_workers}"]


def _has_gpu(options: PipelineOptions) -> bool:
    """Dataflow takes the request in any of these three places."""
    asked = (
        *(options.view_as(GoogleCloudOptions).dataflow_service_options or ()),
        *(options.view_as(DebugOptions).experiments or ()),
        *(options.view_as(StandardOptions).resource_hints or ()),
    )
    return any(re.match(r"(worker_)?accelerator=.*nvidia", each) for each in asked)


def on_its_gpu(config: Config, options: PipelineOptions) -> Config:
    """A job that pays for a GPU must not fall back to the CPU, as `auto` would."""
    if config.model.device != "auto" or not _has_gpu(options):
        return config
    return structs.replace(config, model=structs.replace(config.model, device="cuda"))


def check_reachable(models: Sequence[str], config: Config) -> None:
    """Workers have none of this machine's files or variables, unless it runs their own image."""
    if os.environ.get("FLEX_TEMPLATE_PYTHON_PY_FILE"):
        return
    for path in model_paths(models, config):
        if "://" not in path:
            raise DtsError(f"Dataflow's workers cannot read the model {path}: copy it to gs://")
    if local := [key for key, secret in _secrets(config) if secret.is_local]:
        log.warning(
            "Dataflow's workers will find %s only if their image has it; "
            "use Secret Manager or a gs:// path",
            ", ".join(local),
        )


def _secrets(value: object, key: str = "") -> Iterator[tuple[str, Secret]]:
    """Each secret or certificate in a config, with its key."""
    if isinstance(value, Secret):
        yield key, value
    elif isinstance(value, str) and value and key.endswith("_file"):
        yield key, Secret(file=value)
    elif isinstance(value, Struct):
        for name, inner in structs.asdict(value).items():
            yield from _secrets(inner, f"{key}.{name}".lstrip("."))


def describe(job: Any) -> str:
    """The job as JSON, with the workers' settings, which Beam adds only when it submits."""
    from apache_beam.runners.dataflow.internal import apiclient

    version = apiclient._FNAPI_ENVIRONMENT_MAJOR_VERSION
    environment = apiclient.Environment([], job.options, version, "", job.proto_pipeline)
    job.proto.environment = environment.proto
    return job.json()
