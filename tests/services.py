"""Fixtures for the real services that tests run against."""

import os
import uuid
from contextlib import ExitStack

import pytest

from dts_stream.jvm import broker
from dts_stream.jvm.java import missing_tools


def unavailable(reason):
    """Skip the test on a developer's machine; in CI, where everything is installed, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """HOST:PORT of a real broker that all tests share. DTS_TEST_KAFKA names a ready one."""
    if ready := os.environ.get("DTS_TEST_KAFKA"):
        yield ready
    elif missing := missing_tools(broker.ARTIFACTS):
        with _kafka_container(missing) as container:
            yield container.get_bootstrap_server()
    else:
        with broker.Broker(tmp_path_factory.mktemp("kafka")) as running:
            yield running.address


def _kafka_container(why_not_java):
    import docker
    from testcontainers.kafka import KafkaContainer

    try:
        docker.from_env().ping()
    except (docker.errors.DockerException, OSError):
        unavailable(f"no Kafka: {why_not_java}, and no Docker engine answers")
    return KafkaContainer().with_kraft()


@pytest.fixture
def new_topic(kafka):
    """Call it to create a topic of its own name on the shared broker."""
    from kafka import KafkaAdminClient

    def create(partitions=1, prefix="topic"):
        name = f"{prefix}-{uuid.uuid4().hex[:8]}"
        layout = {"num_partitions": partitions, "replication_factor": 1}
        admin.create_topics({name: layout}, wait_for_metadata=True)
        return name

    admin = KafkaAdminClient(bootstrap_servers=kafka)
    yield create
    admin.close()


@pytest.fixture
def private_kafka(tmp_path_factory):
    """Call it with `Broker`'s options to start a broker that the test may stop and start again."""
    if missing := missing_tools(broker.ARTIFACTS):
        unavailable(f"no private Kafka: {missing}")
    with ExitStack() as running:
        yield lambda **options: running.enter_context(
            broker.Broker(tmp_path_factory.mktemp("kafka"), **options)
        )
