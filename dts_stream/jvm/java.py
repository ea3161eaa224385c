"""Fetch jars once, and run them in a JVM that never outlives this process."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from dts_stream.errors import DtsError

LOGGER = ("org.slf4j:slf4j-api:2.0.16", "org.slf4j:slf4j-simple:2.0.16")
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
# The pipe on stdin closes when this process ends, even by SIGKILL. A watcher then kills the JVM.
_TETHER = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dts-stream"


def jar_dir(artifacts: Sequence[str]) -> Path:
    """Where `fetch` keeps these artifacts, each given as group:name:version."""
    digest = hashlib.sha256(" ".join(artifacts).encode()).hexdigest()[:8]
    return cache_dir() / "-".join([*artifacts[0].split(":")[1:], digest])


def missing_tools(artifacts: Sequence[str]) -> str | None:
    """What has to be installed before these artifacts can run."""
    if not shutil.which("java"):
        return "java is not on the PATH: install Java 17 or later"
    if not jar_dir(artifacts).is_dir() and not shutil.which("mvn"):
        return "mvn is not on the PATH: install Maven, which fetches the jars"
    return None


def fetch(artifacts: Sequence[str]) -> Path:
    """A folder of these artifacts and their dependencies, which appears whole or not at all."""
    if missing := missing_tools(artifacts):
        raise DtsError(missing)
    target = jar_dir(artifacts)
    if target.is_dir():
        return target
    print(f"Fetching {artifacts[0]} with Maven into {target}", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        Path(scratch, "pom.xml").write_text(_pom(artifacts))
        command = ["mvn", "-B", "-q", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=lib"]
        maven = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if maven.returncode:
            cause = (maven.stdout + maven.stderr).strip().partition("\n")[0]
            raise DtsError(f"Maven could not fetch {artifacts[0]}: {cause[:400]}")
        try:
            Path(scratch, "lib").rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another process fetched them meanwhile
                raise
    return target


def _pom(artifacts: Sequence[str]) -> str:
    named = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
    needs = "".join(f"<dependency>{named(*each.split(':'))}</dependency>" for each in artifacts)
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{named('local', 'jars', 1)}"
        f"<dependencies>{needs}</dependencies></project>"
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Jvm:
    """A running `java ARGUMENTS` with these folders' jars. It appends its output to `log`.

    `env` is added to this process's environment.
    """

    def __init__(
        self,
        jars: Sequence[Path],
        arguments: Sequence[str],
        log: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.log = log
        classpath = os.pathsep.join(f"{folder}/*" for folder in jars)
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", "java", "-cp", classpath, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )

    def wait_for_port(self, port: int, name: str, timeout_s: float = 180) -> None:
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.1)
        self.stop(grace_s=0)
        raise DtsError(f"{name} did not start: {self.cause()}")

    def cause(self) -> str:
        """The log's likeliest line on why it stopped."""
        lines = self.log.read_text(errors="replace").splitlines() or ["it logged nothing"]
        faults = [line for line in lines if "Exception" in line and not line[0].isspace()]
        return (faults or lines)[-1][:400]

    def stop(self, grace_s: float = 20) -> None:
        """Ask it to stop, and kill it after `grace_s`; with 0, kill it unasked."""
        try:
            if grace_s:
                self.process.terminate()
                self.process.wait(grace_s)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self.process.communicate()
