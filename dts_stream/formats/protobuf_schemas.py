"""A Protobuf schema from the registry as descriptors, whether it comes compiled or as text."""

import base64
import importlib
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from dts_stream.errors import DtsError, reason_for
from dts_stream.formats.registry import Schema

_ROOT = "dts-stream-root.proto"
_COMPILE_S = 60
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"'\n]+)["']""")
_GOOGLE = re.compile(r"google/(protobuf|type)/[a-z_]+\.proto")
_META_OPTIONS = {
    "file": "File",
    "message": "Message",
    "field": "Field",
    "enum": "Enum",
    "enum_value": "EnumValue",
}
# Confluent's serializers name no reference for these, nor for Google's.
_CONFLUENT = {
    "confluent/meta.proto": """
        package: "confluent" dependency: "google/protobuf/descriptor.proto" syntax: "proto3"
        message_type {
          name: "Meta"
          field {name: "doc" number: 1 type: TYPE_STRING}
          field {name: "params" number: 2 label: LABEL_REPEATED type_name: ".confluent.Meta.Entry"}
          field {name: "tags" number: 3 label: LABEL_REPEATED type: TYPE_STRING}
          nested_type {
            name: "Entry"
            field {name: "key" number: 1 type: TYPE_STRING}
            field {name: "value" number: 2 type: TYPE_STRING}
          }
        }"""
    + "".join(
        f'extension {{name: "{name}_meta" number: 1088 type_name: ".confluent.Meta" '
        f'extendee: ".google.protobuf.{kind}Options"}}'
        for name, kind in _META_OPTIONS.items()
    ),
    "confluent/type/decimal.proto": """
        package: "confluent.type" syntax: "proto3"
        message_type {
          name: "Decimal"
          field {name: "value" number: 1 type: TYPE_BYTES}
          field {name: "precision" number: 2 type: TYPE_UINT32}
          field {name: "scale" number: 3 type: TYPE_INT32}
        }""",
    "confluent/types/decimal.proto": """
        dependency: "confluent/type/decimal.proto" public_dependency: 0 syntax: "proto3"
        """,
}


class MessageTypes:
    """The messages of one schema, by their indexes: [1, 0] is the first within the second."""

    def __init__(self, schema: Schema) -> None:
        self._texts, self._pool = schema.references | {_ROOT: schema.text}, DescriptorPool()
        self._files: dict[str, FileDescriptorProto] = {}
        self._root = self._add(_ROOT)

    def at(self, indexes: list[int]) -> Descriptor:
        """Raises IndexError if there is none."""
        path, level = [self._root.package], self._root.message_type
        for index in indexes:
            # The entries of a map count among the descriptors, but are not in the text.
            message = [each for each in level if not each.options.map_entry][index]
            path, level = [*path, message.name], message.nested_type
        return self._pool.FindMessageTypeByName(".".join(filter(None, path)))

    def _add(self, name: str) -> FileDescriptorProto:
        if name not in self._files:
            file = self._load(name)
            file.name = name
            for needed in file.dependency:
                self._add(needed)
            self._pool.Add(file)
            self._files[name] = file
        return self._files[name]

    def _load(self, name: str) -> FileDescriptorProto:
        if text := self._texts.get(name):
            if _BASE64.fullmatch(text):
                return FileDescriptorProto.FromString(base64.b64decode(text))
            return self._compile(text)
        if name in _CONFLUENT:
            return text_format.Parse(_CONFLUENT[name], FileDescriptorProto())
        if not _GOOGLE.fullmatch(name):
            raise ValueError(f"it imports {name[:100]!r}, and has no reference to that")
        module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
        return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)

    def _compile(self, text: str) -> FileDescriptorProto:
        """Its imports are handed over compiled, so no name from the registry becomes a path."""
        if not importlib.util.find_spec("grpc_tools"):
            raise DtsError("the registry gives Protobuf as text: install dts-stream[protobuf]")
        for name in _IMPORT.findall(text):
            if name in self._texts or name in _CONFLUENT or _GOOGLE.fullmatch(name):
                self._add(name)
        try:
            return self._run_protoc(text)
        except (OSError, subprocess.SubprocessError) as error:  # no fault of the schema's
            raise DtsError(f"cannot compile a Protobuf schema: {reason_for(error)}") from None

    def _run_protoc(self, text: str) -> FileDescriptorProto:
        with tempfile.TemporaryDirectory(prefix="dts-protoc-") as scratch:
            source, imports, out = (Path(scratch, name) for name in (_ROOT, "imports", "out"))
            source.write_text(text, "utf-8")
            imports.write_bytes(FileDescriptorSet(file=self._files.values()).SerializeToString())
            command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={scratch}"]
            command += [f"--descriptor_set_in={imports}", f"--descriptor_set_out={out}", _ROOT]
            done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_S)
            if done.returncode == 1 and "Traceback" not in done.stderr:
                raise ValueError(done.stderr.strip())
            done.check_returncode()
            return FileDescriptorSet.FromString(out.read_bytes()).file[0]
