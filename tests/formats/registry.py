"""A small schema registry on loopback: the calls that serializers make, and Apache Avro's own check
of backward compatibility."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


class LocalRegistry:
    """`fault`, a status and a body, answers every call while it is set."""

    def __init__(self, login=None, tls=None):
        self.login, self._tls, self.fault = login, tls, None
        self.schemas, self.subjects, self.calls = [], {}, []
        self._port, self._lock = 0, threading.Lock()
        self.start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._port}"

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._server.registry, self._port = self, self._server.server_port
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def client(self):
        return SchemaRegistryClient({"url": self.url})

    def add(self, text, kind="AVRO", subject=None, references=()):
        """Gives the header of a message that has this schema."""
        stored = {"schema": text if isinstance(text, str) else json.dumps(text)}
        stored |= {"schemaType": kind} if kind != "AVRO" else {}
        stored |= {"references": list(references)} if references else {}
        number = self._store(subject or f"subject-{len(self.schemas)}", stored)
        return b"\0" + number.to_bytes(4)

    def avro_writer(self, schema, topic="in"):
        text = json.dumps(schema) if isinstance(schema, dict | list) else schema
        serializer = AvroSerializer(self.client(), text, conf=BY_TOPIC)
        return lambda value: serializer(value, context(topic))

    def read_avro(self, topic, payloads):
        deserializer = AvroDeserializer(self.client(), conf=BY_TOPIC)
        return [deserializer(payload, context(topic)) for payload in payloads]

    def answer(self, path, body, login):
        self.calls.append(path)
        if self.fault:
            return self.fault
        if login != self.login:
            return 401, {"error_code": 401, "message": "Unauthorized"}
        if match := re.fullmatch(r"/schemas/ids/(\d+)", path):
            known = 0 < int(match[1]) <= len(self.schemas)
            return (200, self.schemas[int(match[1]) - 1]) if known else _missing(40403)
        if not (match := re.fullmatch(r"/subjects/([^/]+)(/versions)?(?:/(\d+))?", path)):
            return _missing(404)
        subject = unquote(match[1])
        versions = self.subjects.get(subject, [])
        if match[3]:
            known = 0 < int(match[3]) <= len(versions)
            return self._version(subject, int(match[3])) if known else _missing(40402)
        stored = {key: body[key] for key in ("schema", "schemaType", "references") if body.get(key)}
        if match[2]:
            if not self._fits(subject, stored):
                return 409, {"error_code": 409, "message": "Schema is incompatible"}
            self._store(subject, stored)
        version = self.subjects[subject].index(self.schemas.index(stored) + 1) + 1
        return self._version(subject, version)

    def _version(self, subject, version):
        number = self.subjects[subject][version - 1]
        return 200, {"subject": subject, "version": version, "id": number} | self.schemas[
            number - 1
        ]

    def _store(self, subject, stored):
        with self._lock:
            if stored not in self.schemas:
                self.schemas.append(stored)
            number, versions = self.schemas.index(stored) + 1, self.subjects.setdefault(subject, [])
            if number not in versions:
                versions.append(number)
            return number

    def _fits(self, subject, stored):
        earlier = [self.schemas[number - 1] for number in self.subjects.get(subject, [])]
        if stored.get("schemaType", "AVRO") != "AVRO" or stored in earlier or not earlier:
            return True
        new, check = avro.schema.parse(stored["schema"]), ReaderWriterCompatibilityChecker()
        results = (check.get_compatibility(new, avro.schema.parse(e["schema"])) for e in earlier)
        return all(each.compatibility is SchemaCompatibilityType.compatible for each in results)


def context(topic="in"):
    return SerializationContext(topic, MessageField.VALUE)


def record(name="Reading", /, **fields):
    """An Avro record's schema."""
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def _missing(code):
    return 404, {"error_code": code, "message": "Not found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.registry.answer(
            urlsplit(self.path).path, body and json.loads(body), self.headers.get("Authorization")
        )
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(content)))
        if status == 302:
            self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
