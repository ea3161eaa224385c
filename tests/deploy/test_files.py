"""The deployment files, checked by their own tools and schemas. Nothing here needs an engine."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from dts_stream.beam.launch import Launch
from dts_stream.cli.main import cli
from dts_stream.config import load_config
from tests.monitoring.support import DEPLOY, tool

pytestmark = pytest.mark.deploy

ROOT = DEPLOY.parent
KUBERNETES = "1.34"
SETTINGS = {"DTS_DATA": "/my/data.csv", "GRAFANA_PASSWORD": "chosen"}


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def compose(settings):
    command = tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"
    return json.loads(output(*command, env={"PATH": os.environ["PATH"], **settings}))["services"]


@pytest.fixture(scope="module", params=["kubernetes", "kubernetes-gpu"])
def folder(request):
    return DEPLOY / request.param


@pytest.fixture(scope="module")
def manifests(folder):
    return list(yaml.safe_load_all(output(tool("kustomize"), "build", folder)))


@pytest.fixture(scope="module")
def pods(manifests):
    """The templates of the Flink pods, of the TaskManagers' additions, and of the job's pod."""
    spec = {each["kind"]: each.get("spec") for each in manifests}
    flink = spec["FlinkDeployment"]
    return flink["podTemplate"], flink["taskManager"]["podTemplate"], spec["Deployment"]["template"]


def test_the_dockerfiles_pass_hadolint():
    hadolint = tool("hadolint", str(Path(sys.executable).with_name("hadolint")))
    output(hadolint, ROOT / "Dockerfile", DEPLOY / "dataflow/Dockerfile")


def test_the_image_asks_for_extras_that_the_package_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r'ARG EXTRAS="(.*)"', (ROOT / "Dockerfile").read_text())[1].split()
    assert {"avro", "protobuf"} <= set(extras) <= project["optional-dependencies"].keys()


def test_the_image_has_the_beam_version_that_the_package_needs():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    version = re.search(r"_sdk:(\S+)", (ROOT / "Dockerfile").read_text())[1]
    assert f"apache-beam=={version}" in needs


def test_the_compose_stack_listens_on_loopback_and_mounts_existing_files_read_only():
    services = compose(SETTINGS).values()
    assert {port["host_ip"] for each in services for port in each.get("ports", [])} == {"127.0.0.1"}
    binds = [v for each in services for v in each.get("volumes", []) if v["type"] == "bind"]
    assert all(bind["read_only"] for bind in binds)
    absent = {bind["source"] for bind in binds if not Path(bind["source"]).exists()}
    assert absent == {SETTINGS["DTS_DATA"]}


def test_the_compose_stack_has_no_default_password():
    with pytest.raises(subprocess.CalledProcessError):
        compose(SETTINGS | {"GRAFANA_PASSWORD": ""})


def test_the_manifests_and_pod_templates_fit_the_kubernetes_schemas(manifests, pods):
    standard = [each for each in manifests if each["kind"] != "FlinkDeployment"]
    for resource in standard + [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in pods]:
        resource["metadata"].setdefault("name", "template")
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def test_the_pods_are_not_root_and_cannot_write_the_model(pods):
    flink, task_manager, job = (pod["spec"] for pod in pods)
    assert flink["securityContext"]["runAsNonRoot"] and job["securityContext"]["runAsNonRoot"]
    workers = task_manager["containers"][1]
    read_only = {"name": "models", "mountPath": "/models", "readOnly": True}
    assert all(read_only in each["volumeMounts"] for each in (workers, job["containers"][0]))


def test_only_the_overlay_asks_for_a_gpu_and_then_insists_on_it(folder, pods):
    _, task_manager, job = (pod["spec"] for pod in pods)
    workers = task_manager["containers"][1]
    signs = {
        "nvidia.com/gpu" in workers["resources"]["limits"],
        "tolerations" in task_manager,
        workers["image"].endswith(":cuda"),
        "--device=cuda" in job["containers"][0]["args"],
    }
    assert signs == {folder.name == "kubernetes-gpu"}


def test_the_deployed_command_lines_name_real_options(pods):
    def parse(name, *arguments):
        command = cli.get_command(None, name)
        context = command.context_class(command, **command.context_settings)
        return command.make_parser(context).parse_args(list(arguments))[0]

    services = compose(SETTINGS)
    assert parse(*services["replayer"]["command"])["copies"]
    for arguments in (services["job"]["command"], pods[2]["spec"]["containers"][0]["args"]):
        given = parse(*arguments)
        assert not Launch(given["runner"], given["beam_options"], endless=True).workers_here


def test_prometheus_looks_where_the_workers_listen(pods):
    config = load_config(DEPLOY / "kubernetes/config.toml").metrics
    job = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())["scrape_configs"][0]
    [lookup] = job["dns_sd_configs"]
    assert (config.host, config.port) == ("0.0.0.0", lookup["port"])
    assert compose(SETTINGS)["workers"]["network_mode"] == f"service:{lookup['names'][0]}"
    assert pods[1]["spec"]["containers"][1]["ports"][0]["containerPort"] == config.port


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_grafana_schema_knows_every_key_of_the_dashboard():
    def leaves(node, path=()):
        if not isinstance(node, dict | list):
            return {(path, node)} if node is not None else set()
        children = node.items() if isinstance(node, dict) else enumerate(node)
        return {leaf for key, child in children for leaf in leaves(child, (*path, key))}

    register_default_plugins()
    written = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    understood = json.loads(JSONEncoder().encode(Dashboard.from_json(written)))
    assert leaves(written) <= leaves(understood)
