"""Run a pipeline on Flink: a local one started for the job, or a cluster's by its address."""

import argparse
import json
import logging
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState
from google.protobuf.json_format import MessageToJson

from dts_stream.beam.pool import start_pool
from dts_stream.errors import DtsError
from dts_stream.jvm import flink
from dts_stream.jvm.java import Jvm, free_port

log = logging.getLogger(__name__)

_LOCAL = ("[auto]", "[local]")
_ENDED = ("FINISHED", "CANCELED", "FAILED")


def split_options(args: Sequence[str], endless: bool) -> tuple[dict[str, Any], list[str]]:
    """Part the options of Beam's Java runner, and our `--flink_conf`, from the Python SDK's."""
    parser = argparse.ArgumentParser("Flink options", add_help=False, allow_abbrev=False)
    parser.add_argument("--flink_conf", action="append", metavar="KEY=VALUE")
    parser.add_argument("--checkpointing_interval", type=int, default=10_000)
    parser.add_argument("--parallelism", type=int)
    parser.add_argument("--number_of_execution_retries", type=int, default=None if endless else 2)
    parser.add_argument("--execution_retry_delay", type=int, default=None if endless else 1000)
    parser.add_argument("--max_bundle_size", type=int, default=64)
    # The source reads once a bundle, so this bounds the latency. Beam's default is a second.
    parser.add_argument("--max_bundle_time_mills", type=int, default=100)
    for name in ("checkpoint_timeout_millis", "min_pause_between_checkpoints"):
        parser.add_argument(f"--{name}", type=int)
    for name in (
        "checkpointing_mode",
        "savepoint_path",
        "state_backend",
        "state_backend_storage_path",
    ):
        parser.add_argument(f"--{name}")
    for name in (
        "externalized_checkpoints_enabled",
        "retain_externalized_checkpoints_on_cancellation",
    ):
        parser.add_argument(f"--{name}", action="store_true", default=None)
    known, rest = parser.parse_known_args(args)
    if not endless:
        # With checkpoints Beam keeps its sources open, and the job would never end. A bounded run
        # recovers from the group's commits instead.
        known.checkpointing_interval = None
    # Steps that an earlier release had and this one lacks go on from the group's commits instead.
    return vars(known) | {"allow_non_restored_state": bool(known.savepoint_path)}, rest


class FlinkRunner(PipelineRunner):
    """Unless `--environment_type` says otherwise, Python workers are threads of this process."""

    def __init__(self, java_options: dict[str, Any]) -> None:
        self._java_options, self._resources = java_options, ExitStack()

    def default_environment(self, options: PipelineOptions) -> Any:
        portable = options.view_as(PortableOptions)
        if portable.environment_type in (None, "LOOPBACK"):
            pool, portable.environment_config = start_pool()
            portable.environment_type = "EXTERNAL"
            self._resources.callback(pool.stop, 0)
        return super().default_environment(options)

    def run_portable_pipeline(self, pipeline: Any, options: PipelineOptions) -> "FlinkJob":
        _embed_files(pipeline)
        values = options.get_all_options() | self._java_options
        with self._resources as resources:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="dts-flink-")))
            settings = _settings(values, folder)
            local = values["flink_master"] in _LOCAL
            # A local Flink's workers are threads, which only get in each other's way.
            values["parallelism"] = values["parallelism"] or (1 if local else 2)
            if local:
                url = f"http://127.0.0.1:{settings['rest.bind-port']}"
                values["flink_master"] = "[local]"
            else:
                url = values["flink_master"].rstrip("/")
                url = url if "://" in url else f"http://{url}"
                _check_cluster(url, values["job_name"])
            values |= {"runner": None, "flink_conf": None}
            encoded = JobServiceHandle.encode_pipeline_options(values)
            jvm = flink.submit(MessageToJson(pipeline), MessageToJson(encoded), settings, folder)
            resources.callback(jvm.stop, grace_s=0)
            return FlinkJob(jvm, url, values["job_name"], resources.pop_all())


def _settings(values: dict[str, Any], folder: Path) -> dict[str, str]:
    """Flink's own configuration. A cluster has its own, to which only `--flink_conf` is added."""
    settings = {}
    if values["flink_master"] in _LOCAL:
        settings = {
            "rest.address": "127.0.0.1",
            "rest.bind-address": "127.0.0.1",
            "rest.bind-port": str(free_port()),
            "jobmanager.bind-host": "127.0.0.1",
            "taskmanager.bind-host": "127.0.0.1",
            "execution.checkpointing.dir": (folder / "checkpoints").as_uri(),
        }
        if values["savepoint_path"]:  # Beam passes it on only to a cluster
            settings["execution.state-recovery.path"] = values["savepoint_path"]
            settings["execution.state-recovery.ignore-unclaimed-state"] = "true"
    for pair in values["flink_conf"] or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise DtsError(f"--flink_conf is {pair}, but must be KEY=VALUE")
        settings[key] = value
    return settings


def _embed_files(pipeline: Any) -> None:
    """Carry files such as `--extra_package` in the job, as a cluster cannot read this disk."""
    for environment in pipeline.components.environments.values():
        for artifact in environment.dependencies:
            if artifact.type_urn == common_urns.artifact_types.FILE.urn:
                file = beam_runner_api_pb2.ArtifactFilePayload.FromString(artifact.type_payload)
                content = beam_runner_api_pb2.EmbeddedFilePayload(data=Path(file.path).read_bytes())
                artifact.type_urn = common_urns.artifact_types.EMBEDDED.urn
                artifact.type_payload = content.SerializeToString()


def _rest(url: str, method: str = "GET") -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # as Flink's client is
    with direct.open(urllib.request.Request(url, method=method), timeout=10) as reply:
        return json.load(reply)


def _live_job(url: str, name: str) -> str | None:
    jobs = _rest(f"{url}/jobs/overview")["jobs"]
    live = (job["jid"] for job in jobs if job["name"] == name and job["state"] not in _ENDED)
    return next(live, None)


def _check_cluster(url: str, name: str) -> None:
    try:
        twin = _live_job(url, name)
    except (OSError, ValueError, KeyError) as error:
        raise DtsError(f"no Flink answers at {url} ({error}): check --flink_master") from None
    if twin:
        raise DtsError(f"Flink at {url} already runs {name} as job {twin}: cancel that first")


def root_cause(trace: str) -> str:
    """The last exception named in a Java trace, or in the Python traceback that it quotes."""
    _, quoted, python = trace.rpartition("Traceback (most recent call last):")
    heads = [line for line in python.splitlines() if line and not line[0].isspace()] or [trace]
    causes = [line.removeprefix("Caused by: ") for line in heads if line.startswith("Caused by: ")]
    cause = heads[0] if quoted or not causes else causes[-1]
    return cause.rpartition("DtsError: ")[2].partition(" [while running")[0][:400]


class FlinkJob(PipelineResult):
    _state: str

    def __init__(self, jvm: Jvm, url: str, name: str, resources: ExitStack) -> None:
        super().__init__(PipelineState.RUNNING)
        self._jvm, self._url, self._name, self._resources = jvm, url, name, resources
        self._reported_ms = 0

    def wait_until_finish(self, duration: float | None = None) -> str:
        deadline = time.monotonic() + (duration or float("inf")) / 1000
        while self._state == PipelineState.RUNNING and time.monotonic() < deadline:
            try:
                status = self._jvm.process.wait(1)
            except subprocess.TimeoutExpired:
                self._report_failures()
                continue
            with self._resources:
                self._state = PipelineState.FAILED if status else PipelineState.DONE
                if status:
                    trace = self._jvm.log.read_text(errors="replace")
                    _, thrown, trace = trace.rpartition('Exception in thread "main" ')
                    cause = root_cause(trace) if thrown else f"its JVM ended with status {status}"
                    raise DtsError(f"the Flink job failed: {cause}")
        return self._state

    def cancel(self) -> None:
        with self._resources, suppress(OSError, subprocess.TimeoutExpired):
            self._state = PipelineState.CANCELLED
            if job := _live_job(self._url, self._name):
                _rest(f"{self._url}/jobs/{job}?mode=cancel", "PATCH")
                self._jvm.process.wait(10)

    def _report_failures(self) -> None:
        """Flink restarts a failed job by itself, and would do so for ever without a word."""
        with suppress(OSError):
            if not (job := _live_job(self._url, self._name)):
                return
            url = f"{self._url}/jobs/{job}"
            for entry in _rest(f"{url}/exceptions?maxExceptions=1")["exceptionHistory"]["entries"]:
                if entry["timestamp"] <= self._reported_ms:
                    continue
                self._reported_ms, cause = entry["timestamp"], root_cause(entry["stacktrace"])
                # No restart mends a savepoint that does not fit, or a set-up that never worked.
                if "DtsError: " in entry["stacktrace"] and (
                    cause.startswith("the saved state")
                    or not _rest(f"{url}/checkpoints")["counts"]["completed"]
                ):
                    self.cancel()
                    raise DtsError(cause)
                log.error("Flink restarts the job: %s", cause)
