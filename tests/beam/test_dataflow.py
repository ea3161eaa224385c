"""The Dataflow job is built offline, in a process that can open no socket and start no gcloud."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import apache_beam as beam
import pytest
import torch
from apache_beam.options.pipeline_options import PipelineOptions

from dts_stream import DtsError, FillGaps, load_config
from dts_stream.beam import dataflow
from dts_stream.beam.launch import Launch, run_pipeline
from tests.services import unavailable
from tests.stream.checks import messages

TEMPLATE = Path(__file__).parents[2] / "deploy" / "dataflow"
CLOUD = ["--project=example-project", "--region=europe-west4", "--temp_location=gs://example/tmp"]
IMAGE = "--sdk_container_image=registry.invalid/dts-stream:1"
GPU = "accelerator=type:nvidia-l4;count:1;install-nvidia-driver"

# An attempt ends the process at once, so that no library can catch it and carry on. gRPC's
# sockets are opened in C, out of the hook's sight, so its channels are barred too.
OFFLINE = """
import os, runpy, sys

os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")

def refuse(*what, **_):
    print("tried to reach out:", what, file=sys.stderr, flush=True)
    os._exit(99)

BARRED = ("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.send", "subprocess.")
def hook(event, args):
    if event.startswith(BARRED) and args[0] != "/sbin/ldconfig":  # how ctypes finds a library
        refuse(event, args)

sys.addaudithook(hook)
import grpc
grpc.secure_channel = grpc.insecure_channel = refuse
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def offline(script, *arguments):
    command = [sys.executable, "-c", OFFLINE, str(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_guard_stops_a_lookup(tmp_path):
    (tmp_path / "look.py").write_text("import socket; socket.getaddrinfo('127.0.0.1', 1)")
    assert offline(tmp_path / "look.py").returncode == 99


def test_the_template_builds_a_streaming_gpu_job_offline(tmp_path):
    if not (find_spec("google.cloud") and find_spec("google.cloud.dataflow")):
        unavailable("Beam's Dataflow client is not installed")
    (tmp_path / "settings.toml").write_text(
        "[kafka]\nsecurity_protocol = 'SASL_SSL'\nca_file = 'gs://example/ca.pem'\n"
        "username = 'dts'\npassword = { secret_manager = 'projects/example/secrets/kafka' }\n"
        "[input]\nformat = 'avro'\n[output]\nencoding = 'avro'\n"
        "[registry]\nurl = 'https://registry.invalid'\nca_file = 'gs://example/ca.pem'\n"
        "token = { env = 'ONLY_ON_WORKERS' }\n"
    )
    parameters = {
        "model": "gs://example/model",
        "bootstrap_servers": "kafka.invalid:9092",
        "sdk_container_image": "registry.invalid/dts-stream:1",
        "input_topic": "in",
        "output_topic": "out",
        "live_topic": "live",
        "dead_letter_topic": "dead",
        "group": "Plant 7",
        "config": tmp_path / "settings.toml",
        "shards": 32,
        "gpu": "nvidia-l4",
    }
    declared = json.loads((TEMPLATE / "metadata.json").read_text())["parameters"]
    assert {parameter["name"] for parameter in declared} == set(parameters)
    options = [f"--{name}={value}" for name, value in parameters.items()]
    done = offline(TEMPLATE / "main.py", "--runner=DataflowRunner", "--dry_run", *CLOUD, *options)
    assert done.returncode == 0, done.stderr
    job = json.loads(done.stdout)
    environment = job["environment"]
    assert job["type"] == "JOB_TYPE_STREAMING" and job["name"].startswith("dts-stream-plant-7-")
    gpu = "worker_accelerator=type:nvidia-l4;count:1;install-nvidia-driver:latest"
    assert environment["serviceOptions"] == [gpu]
    assert "no_use_multiple_sdk_containers" in environment["experiments"]
    assert "use_multiple_sdk_containers" not in environment["experiments"]
    scaling = environment["workerPools"][0]["autoscalingSettings"]
    assert scaling["algorithm"] == "AUTOSCALING_ALGORITHM_NONE"
    images = environment["workerPools"][0]["sdkHarnessContainerImages"]
    assert {image["containerImage"] for image in images} == {parameters["sdk_container_image"]}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (CLOUD[:1], "needs --region, --temp_location"),
        ([*CLOUD, "--temp_location=/tmp"], "not like gs://"),
        ([*CLOUD, "--update"], "cannot be a --dry_run"),
    ],
)
def test_what_beam_would_look_up_online_is_refused(options, complaint):
    given = [*options, "--dry_run=True", IMAGE]
    with pytest.raises(DtsError, match=complaint):
        dataflow.prepare(PipelineOptions(given))


@pytest.mark.parametrize(
    "asked",
    [
        f"--dataflow_service_options=worker_{GPU}",
        f"--experiments=worker_{GPU}",
        f"--resource_hints={GPU}",
    ],
)
def test_asking_for_a_gpu_turns_auto_into_cuda(asked):
    def device(chosen, *given):
        config = load_config(model={"device": chosen})
        return dataflow.on_its_gpu(config, PipelineOptions(given)).model.device

    assert (device("auto", asked), device("cpu", asked), device("auto")) == ("cuda", "cpu", "auto")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_job_that_asked_for_a_gpu_fails_without_one():
    launch = Launch("direct", [f"--dataflow_service_options=worker_{GPU}"], endless=False)
    with pytest.raises(DtsError, match="device cuda cannot be used"), launch.pipeline() as pipeline:
        pipeline | beam.Create(messages("a", range(40))) | FillGaps()


def test_a_job_that_may_grow_never_shrinks_below_its_first_size():
    given = [*CLOUD, IMAGE, "--dry_run", "--num_workers=3", "--max_num_workers=9"]
    options = Launch("dataflow", given, endless=True).options.get_all_options()
    assert options["autoscaling_algorithm"] is None
    assert options["dataflow_service_options"] == ["min_num_workers=3"]


def test_what_only_this_machine_has_is_pointed_out(model_dir, caplog):
    login = {"security_protocol": "SASL_SSL", "username": "a", "password": {"env": "PASSWORD"}}
    config = load_config(kafka=login | {"ca_file": "ca.pem", "cert_file": "gs://example/a.pem"})
    with pytest.raises(DtsError, match="workers cannot read the model"):
        run_pipeline(str(model_dir), config, "dataflow", [*CLOUD, IMAGE, "--dry_run"], False)
    dataflow.check_reachable(["gs://example/model"], config)
    assert "find kafka.ca_file, kafka.password only if" in caplog.text
