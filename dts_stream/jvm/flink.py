"""Beam's Flink runner, with a Flink inside. `python -m dts_stream.jvm.flink` fetches its jars."""

import json
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from dts_stream.errors import DtsError
from dts_stream.jvm import loopback
from dts_stream.jvm.java import LOGGER, Jvm, fetch

# The version is the Beam SDK's in pyproject.toml.
ARTIFACTS = ("org.apache.beam:beam-runners-flink-1.20:2.77.0", *LOGGER)
JVM_OPTIONS = (
    *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in ("lang", "nio", "util")),
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",  # it only moves bytes, and the second compiler costs more than that
    "-XX:+ExitOnOutOfMemoryError",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)


def submit(pipeline_json: str, options_json: str, settings: Mapping[str, str], folder: Path) -> Jvm:
    """Run a portable pipeline. The JVM ends when the job does, with status 0 if it finished.

    The pipeline travels on the classpath. Beam's job server could carry it instead, but would
    accept jobs from anyone, on every network interface.
    """
    jars = fetch(ARTIFACTS)
    with zipfile.ZipFile(folder / "pipeline.jar", "w") as jar:
        jar.writestr(loopback.CLASS, loopback.patched_class(jars))
        jar.writestr("BEAM-PIPELINE/pipeline-manifest.json", '{"defaultJobName": "job"}')
        jar.writestr("BEAM-PIPELINE/job/pipeline.json", pipeline_json)
        jar.writestr("BEAM-PIPELINE/job/pipeline-options.json", options_json)
    (folder / "config.yaml").write_text(json.dumps(settings))
    arguments = [
        *JVM_OPTIONS,
        f"-Djava.io.tmpdir={folder}",
        "org.apache.beam.runners.flink.FlinkPipelineRunner",
        f"--flink-conf-dir={folder}",
    ]
    return Jvm([folder, jars], arguments, folder / "flink.log")


if __name__ == "__main__":
    try:
        print(fetch(ARTIFACTS))
    except DtsError as error:
        sys.exit(f"error: {error}")
