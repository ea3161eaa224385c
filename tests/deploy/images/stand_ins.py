"""Base images made on this machine, under the names that the Dockerfiles ask for."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.deploy.images.store import ROOT

# Programs in the build trust what this machine trusts, as behind a company's proxy.
TRUSTED = "etc/ssl/certs/ca-certificates.crt"
LOCAL_AUTHORITIES = "usr/local/share/ca-certificates"
LAUNCHER = '#!/bin/sh\nexec python "$FLEX_TEMPLATE_PYTHON_PY_FILE" "$@"\n'


def python(folder, _tag):
    """Debian 12 and its own Python 3.11, which pip may install into as in the official image."""
    packages = "--include=ca-certificates,netbase,python3-pip,python-is-python3,tzdata"
    subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", folder], check=True)
    (folder / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
    shutil.rmtree(folder / "var/cache/apt")
    shutil.copytree(f"/{LOCAL_AUTHORITIES}", folder / LOCAL_AUTHORITIES, dirs_exist_ok=True)
    subprocess.run(["chroot", folder, "update-ca-certificates"], check=True)
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    return {
        "PATH": path,
        "LANG": "C.UTF-8",
        "SSL_CERT_FILE": f"/{TRUSTED}",
        "PIP_CERT": f"/{TRUSTED}",
    }


def beam(folder, tag):
    """Beam's real `boot`, built from the source of that release."""
    (target := folder / "opt/apache/beam").mkdir(parents=True)
    module = f"github.com/apache/beam/sdks/v2/python/container@v{tag}"
    settings = os.environ | {"GOBIN": str(target), "CGO_ENABLED": "0"}
    subprocess.run(["go", "install", module], env=settings, check=True)
    (target / "container").rename(target / "boot")
    return {}


def launcher(folder, _tag):
    """Google's launcher has no public source. This one only starts the template's program."""
    (target := folder / "opt/google/dataflow/python_template_launcher").parent.mkdir(parents=True)
    target.write_text(LAUNCHER)
    target.chmod(0o755)
    return {}


def make(store):
    """Add those that the store lacks."""
    recipes = {"base": python, "beam": beam, "launcher": launcher}
    text = (ROOT / "Dockerfile").read_text() + (ROOT / "deploy/dataflow/Dockerfile").read_text()
    for name, tag, stage in re.findall(r"^FROM (\S+):(\S+) AS (\w+)", text, re.MULTILINE):
        if not store.has(f"{name}:{tag}"):
            with tempfile.TemporaryDirectory(dir=store.folder) as scratch:
                (folder := Path(scratch, "root")).mkdir()
                store.add(f"{name}:{tag}", folder, recipes[stage](folder, tag))
