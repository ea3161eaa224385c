"""Settings that go straight to the Kafka clients, and the topics that a job creates."""

import base64
import logging
import os
import pickle
import re
import select
import socket
import threading
import tomllib
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats.encode import Message
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.topics import prepare_input, prepare_output
from tests.stream.checks import Topics, eventually

PASSWORD = "made-up-for-the-proxy"


@pytest.mark.kafka
def test_settings_reach_their_clients_in_either_spelling(kafka, tmp_path):
    (tmp_path / "settings.toml").write_text(
        f"[kafka]\nbootstrap_servers = '{kafka}'\n"
        "client = { connections.max.idle.ms = 123456, 'client.rack' = 'a', client_id = 'all' }\n"
        "producer = { client_id = 'own', linger_ms = 5 }\n"
    )
    config = load_config(tmp_path / "settings.toml").kafka
    with (
        closing(clients.consumer(config)) as consumer,
        closing(clients.producer(config)) as producer,
        closing(clients.admin(config)) as admin,
    ):
        made = [each.config for each in (consumer, producer, admin)]
    assert [each["connections_max_idle_ms"] for each in made] == [123456] * 3
    assert [each["client_id"] for each in made] == ["all", "own", "all"]
    assert (made[0]["client_rack"], made[1]["linger_ms"]) == ("a", 5)
    hasty = load_config(kafka={"bootstrap_servers": kafka, "client": {"request_timeout_ms": 100}})
    with pytest.raises(DtsError, match=r"refuses its settings: .*request"):
        clients.consumer(hasty.kafka)


@pytest.mark.parametrize(
    ("kafka", "complaint"),
    [
        ({"producer": {"acks": 1}}, "could lose messages"),
        ({"client": {"enable.auto.commit": True}}, "could lose messages"),
        ({"client": {"max_in_flight_requests_per_connection": 5}}, "could reorder"),
        ({"consumer": {"group_id": "other"}}, r"set by kafka\.group"),
        ({"client": {"sasl": {"jaas": {"config": PASSWORD}}}}, "keys of their own"),
        ({"client": {"proxy_url": f"http://me:{PASSWORD}@proxy.invalid:1"}}, "as a secret"),
        ({"producer": {"lingerms": 5}}, r"is it linger_ms\?"),
        ({"consumer": {"linger_ms": 5}}, "no setting of kafka-python's consumer"),
        ({"producer": {"linger_ms": PASSWORD}}, "a whole number"),
        ({"producer": {"max_request_size": 1000}}, "from 300,000"),
        ({"client": {"client_id": {}}}, "text or a secret"),
    ],
)
def test_a_harmful_or_mistaken_setting_is_refused_and_not_quoted(kafka, complaint):
    with pytest.raises(DtsError, match=complaint) as refusal:
        load_config(kafka=kafka)
    assert PASSWORD not in str(refusal.value)


class Proxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.logins.add(base64.b64decode(self.headers["Proxy-Authorization"].split()[1]))
        with socket.create_connection(self.server.broker) as broker, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {broker: self.connection, self.connection: broker}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.mark.kafka
def test_a_secret_setting_is_read_by_the_worker_and_stays_out_of_sight(topics, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    topics = topics()
    config = topics.config(kafka={"client": {"proxy_url": {"env": "PROXY"}}})
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.broker, proxy.logins = topics.address.rsplit(":", 1), set()
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("PROXY", f"http://me:{PASSWORD}@127.0.0.1:{proxy.server_port}")
        with closing(Publisher(config.kafka)) as publisher:
            publisher.send(topics.output, [Message(b"key", b"value")])
            publisher.wait()
        with closing(clients.consumer(config.kafka)) as consumer:
            assert list(clients.end_offsets(consumer, topics.output).values()) == [1]
        prepare_output(config)
        proxy.shutdown()
    assert proxy.logins == {f"me:{PASSWORD}".encode()}
    monkeypatch.setenv("PROXY", f"//me:{PASSWORD}@127.0.0.1:1")
    with pytest.raises(DtsError, match="proxy_url must look like") as refusal:
        prepare_output(config)
    assert PASSWORD not in f"{caplog.text}{refusal.value}{pickle.dumps(config)}"


def test_event_hubs_gets_its_limits_unasked():
    config = load_config(kafka={"bootstrap_servers": "plant.servicebus.invalid:9093"}).kafka
    options = clients._options(config, "producer", {"max_request_size": 1 << 30})
    assert options["max_request_size"] < 1_046_528 and options["connections_max_idle_ms"] < 240_000


@pytest.mark.kafka
def test_the_live_topic_is_created_and_may_be_compacted(topics):
    topics = topics()
    config = topics.config(output={"live_topic": (live := f"live-{topics.input}")})
    prepare_output(config)
    with topics.admin() as admin:
        assert live in admin.list_topics()
    topics.remake(live, **{"cleanup.policy": "compact"})
    prepare_output(config)


@pytest.mark.kafka
def test_on_a_cluster_new_topics_are_replicated_and_requests_keep_to_its_limit(private_kafka):
    strict = {"socket.request.max.bytes": 1_046_528}  # over which it hangs up, as Event Hubs does
    first = private_kafka(properties=strict)
    private_kafka(properties=strict, joins=first)
    topics = Topics(first.address, lambda _, name: name)
    config = topics.config(kafka={"producer": clients.EVENT_HUBS})
    with topics.admin() as admin:
        admin.create_topics({topics.input: {"num_partitions": 8}}, wait_for_metadata=True)
        eventually(
            lambda: sum(not b["is_fenced"] for b in admin.describe_cluster()["brokers"]) == 2
        )
        prepare_output(config)
        prepare_input(config)
        made = topics.output, topics.dead, f"{topics.group}-state"
        eventually(lambda: all(each["partitions"] for each in admin.describe_topics(made)))
        found = eventually(
            lambda: [p for t in admin.describe_topics(made) for p in t["partitions"]]
        )
    assert {len(partition["replica_nodes"]) for partition in found} == {2}

    letters = [os.urandom(400_000) for _ in range(16)] + [os.urandom(2_000_000)]
    with closing(Publisher(config.kafka)) as publisher:
        for number, value in enumerate(letters):
            publisher.send(topics.input, [Message(None, value, [("reason", b"junk")])], number % 8)
        publisher.wait()
    sizes = sorted(len(record.value) for record in topics.records(topics.input))
    assert sizes == [1024] + [400_000] * 16


def test_the_manuals_settings_are_accepted():
    manual = (Path(__file__).parents[2] / "docs/kafka.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples and all(load_config(**tomllib.loads(each)) for each in examples)
