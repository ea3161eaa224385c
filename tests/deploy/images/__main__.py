"""Build every image on stand-in bases, and run the job from each. `make images` calls this."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from dts_stream.jvm import broker
from dts_stream.jvm.java import fetch
from tests.deploy.images import stand_ins
from tests.deploy.images.store import ROOT, Store

PROGRAMS = "buildah", "bwrap", "debootstrap", "go", "java", "mvn"
TARGETS = "worker", "flink-client", "reports"


def check(store, build_args):
    stand_ins.make(store)
    for target in TARGETS:
        store.build(target, ROOT, f"--target={target}", *(f"--build-arg={a}" for a in build_args))
    store.build("dataflow", ROOT / "deploy/dataflow", "--build-arg=BASE=localhost/worker")
    fetch(broker.ARTIFACTS)
    # A network of loopback alone, as Beam's worker pool listens everywhere and runs any code.
    private = "bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--unshare-net"
    settings = os.environ | {"DTS_IMAGES": str(store.folder), "DTS_TEST_KAFKA": "", "CI": "true"}
    checks = sys.executable, "-m", "pytest", "-v", Path(__file__).with_name("checks.py")
    return subprocess.run([*private, *checks], env=settings).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="reuse the layers in here")
    args = parser.parse_args()
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"error: install {', '.join(absent)}")
    if os.geteuid():
        sys.exit("error: debootstrap and overlay mounts need root")
    with tempfile.TemporaryDirectory(prefix="dts-images-") as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with closing(Store(folder)) as store:
            sys.exit(check(store, args.build_arg))


if __name__ == "__main__":
    main()
