"""Start a pipeline on a named runner, with settings that work, and stop it on a signal."""

import argparse
import logging
import re
import shutil
import signal
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options import pipeline_options as groups
from kafka.errors import KafkaError

from dts_stream.beam import dataflow, flink
from dts_stream.beam.fill_gaps import SHARDS, FillGaps
from dts_stream.beam.kafka_read import ReadFromKafka
from dts_stream.beam.kafka_write import WriteToKafka
from dts_stream.beam.worker import read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.fleet.catalogue import Catalogue, model_paths
from dts_stream.stream import steps, topics
from dts_stream.stream.group import Group
from dts_stream.stream.roots import Job

log = logging.getLogger(__name__)

RUNNERS = ("direct", "flink", "dataflow", "prism", "portable")


def run_pipeline(
    models: str | Sequence[str], config: Config, runner: str, beam_args: list[str], until_end: bool
) -> None:
    """Kafka to Kafka. What can be checked from here is checked before the job starts."""
    parser = argparse.ArgumentParser("dts-stream run", add_help=False, allow_abbrev=False)
    parser.add_argument("--shards", type=int, default=SHARDS)
    own, beam_args = parser.parse_known_args(beam_args)
    launch = Launch(runner, beam_args, endless=not until_end, name=config.kafka.group)
    models = [models] if isinstance(models, str) else list(models)
    if launch.runner == "dataflow":
        dataflow.check_reachable(models, config)
    fill = FillGaps(models, config, own.shards).for_kafka()
    if not (launch.dry_run and any("://" in path for path in model_paths(models, config))):
        steps.check(config, catalogue := Catalogue.of(config, models, read_bytes))
    with launch.pipeline() as pipeline:
        if launch.workers_here:
            serve_metrics(config)
        # Dataflow's workers are often the only ones that can reach the broker.
        if launch.runner != "dataflow":
            topics.prepare_output(config)
            topics.prepare_input(config, None if until_end else threading.Event())
            with closing(Group(config)) as group:
                group.check(Job.of(config, catalogue), members=False)
        pipeline | ReadFromKafka(config, until_end) | fill | WriteToKafka(config)


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Beam sets its level, and gives it a handler."""
    handlers, level = list(logging.root.handlers), logging.root.level
    try:
        yield
    finally:
        logging.root.handlers = handlers
        logging.root.setLevel(level)


class Launch:
    """A runner and its options, checked. `endless` says whether the pipeline is a service."""

    @_root_logger_kept()
    def __init__(
        self, runner: str, args: Sequence[str] = (), *, endless: bool, name: str = "dts-stream"
    ) -> None:
        self.runner, self._endless = _runner_name(runner), endless
        if self.runner == "direct" and endless:
            raise DtsError(
                "Beam's in-process runner leaks memory and misfires timers in an endless run: add "
                "--until-end, use --runner flink, or leave --runner out for the embedded worker"
            )
        self._flink: dict[str, Any] = {}
        if self.runner == "flink":
            self._flink, args = flink.split_options(args, endless)
        # A job server of the user's own knows options that the SDK does not.
        self.options = options = _parse(args, strict=self.runner != "portable")
        cloud = options.view_as(groups.GoogleCloudOptions)
        cloud.job_name = cloud.job_name or _job_name(name)
        options.view_as(groups.SetupOptions).save_main_session = False
        debug = options.view_as(groups.DebugOptions)
        debug.add_experiment("disable_logging_submission_environment")  # which runs pip freeze
        self.dry_run = options.view_as(groups.TestOptions).dry_run
        if self.dry_run and self.runner != "dataflow":
            raise DtsError("--dry_run builds a Dataflow job; it needs --runner dataflow")
        options.view_as(groups.StandardOptions).streaming = endless or self.runner == "flink"
        if self.runner == "dataflow":
            dataflow.prepare(options)
        elif self.runner == "prism":
            prism = options.view_as(groups.PrismRunnerOptions)
            prism.prism_location = prism.prism_location or shutil.which("prism")
            if not prism.prism_location:
                raise DtsError("prism is not on the PATH: give --prism_location; see docs/beam.md")
        elif self.runner == "portable" and not options.view_as(groups.PortableOptions).job_endpoint:
            raise DtsError("the portable runner needs --job_endpoint=HOST:PORT")

    @property
    def workers_here(self) -> bool:
        kind = self.options.view_as(groups.PortableOptions).environment_type
        return self.runner != "dataflow" and kind in (None, "LOOPBACK")

    @contextmanager
    def pipeline(self) -> Iterator[beam.Pipeline]:
        """Build the pipeline in the `with` block; it runs when the block ends."""
        result = None
        try:
            with _interruptible(), _one_line_errors():
                yield (pipeline := self._new_pipeline())
                result = pipeline.run()
                self._follow(result)
        except KeyboardInterrupt:
            log.info("stopping")
            if result:
                with _one_line_errors(), _level("apache_beam", logging.CRITICAL):
                    result.cancel()  # which cuts bundles short
            if not self._endless:
                raise DtsError("stopped before the end of the input") from None

    def _new_pipeline(self) -> beam.Pipeline:
        # "DirectRunner" would download Prism.
        runners = {"direct": "FnApiRunner", "flink": flink.FlinkRunner(self._flink)}
        try:
            return beam.Pipeline(runners.get(self.runner, f"{self.runner}Runner"), self.options)
        except ValueError as error:
            raise DtsError(str(error)) from None

    def _follow(self, result: Any) -> None:
        if self.dry_run:
            print(dataflow.describe(result.job))
        elif self.runner == "dataflow" and (self._endless or not result.has_job):
            log.info("the job is handed to Dataflow, where it goes on without this process")
        else:
            result.wait_until_finish()


def _runner_name(given: str) -> str:
    name = given.lower().removesuffix("runner")
    name = "direct" if name in ("fnapi", "bundlebaseddirect", "switchingdirect") else name
    if name not in RUNNERS:
        raise DtsError(f"--runner is {given}, but must be embedded, {', '.join(RUNNERS)}")
    return name


def _parse(args: Sequence[str], strict: bool) -> groups.PipelineOptions:
    """Beam would drop a misspelt option with a warning."""
    args = ["--dry_run=True" if each == "--dry_run" else each for each in args]
    unknown: list[str] = []
    groups.PipelineOptions([]).get_all_options(
        add_extra_args_fn=lambda parser: unknown.extend(parser.parse_known_args(args)[1])
    )
    if unknown and strict:
        raise DtsError(f"neither dts-stream nor this runner has {unknown[0].partition('=')[0]}")
    return groups.PipelineOptions(args)


def _job_name(group: str) -> str:
    """A name that Dataflow accepts, and that differs where groups do."""
    plain = re.sub(r"[^a-z0-9]+", "-", group.lower())[:40].strip("-")
    if plain != group:
        plain = f"{plain}-{zlib.crc32(group.encode()):08x}"
    return plain if plain.startswith("dts-stream") else f"dts-stream-{plain}"


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                before = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, before)
        yield


def _is_unforeseen(record: logging.LogRecord) -> bool:
    return not isinstance(sys.exception(), DtsError | KafkaError | grpc.RpcError)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Beam wraps a worker's error in others, and prints a trace for each connection that closes."""
    before = threading.excepthook

    def hook(failure: Any) -> None:
        if not isinstance(failure.exc_value, grpc.RpcError):
            before(failure)

    with ExitStack() as undo:
        undo.callback(setattr, threading, "excepthook", before)
        threading.excepthook = hook
        undo.enter_context(_root_logger_kept())
        # It warns whenever another of the worker's threads keeps it waiting for 0.1 s.
        undo.enter_context(_level("kafka.net.selector", logging.ERROR))
        for name in ("common", "worker.data_plane"):
            logger = logging.getLogger(f"apache_beam.runners.{name}")
            logger.addFilter(_is_unforeseen)
            undo.callback(logger.removeFilter, _is_unforeseen)
        try:
            yield
        except (DtsError, RuntimeError) as error:
            if ours := re.findall(r"DtsError: (.*)", f"{type(error).__name__}: {error}"):
                raise DtsError(ours[-1].partition(" [while running")[0]) from None
            raise
        except KafkaError as error:
            raise DtsError(f"Kafka failed: {error}") from None


@contextmanager
def _level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
