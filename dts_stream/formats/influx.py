"""Influx line protocol, read into the shape of Telegraf's JSON."""

import re
from typing import Any

from dts_stream.formats.times import Refused

# Possessive repeats keep the match linear in the length of the line.
_NAME = r"(?:[^\\,= ]++|\\.)++"
_VALUE = r'"(?:[^"\\]++|\\.)*+"|[^", ]*+'
_LINE = re.compile(
    rf"((?:[^\\, ]++|\\.)++)((?:,{_NAME}={_NAME})*+) ++"
    rf"((?:,?{_NAME}=(?:{_VALUE}))++)(?: ++(-?[0-9]{{1,19}}))?"
)
_TAG = re.compile(rf",({_NAME})=({_NAME})")
_FIELD = re.compile(rf"({_NAME})=({_VALUE})")
_ESCAPE = re.compile(r'\\([,= "\\])')
_WORDS = dict.fromkeys(("t", "T", "true", "True", "TRUE"), True)
_WORDS |= dict.fromkeys(("f", "F", "false", "False", "FALSE"), False)


def lines(payload: bytes | str) -> list[str]:
    """The lines of a message that are not blank or comments."""
    try:
        text = payload if isinstance(payload, str) else payload.decode()
    except UnicodeDecodeError:
        raise Refused("bad_line") from None
    return [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]


def parse_line(line: str) -> dict[str, Any]:
    if not (match := _LINE.fullmatch(line)):
        raise Refused("bad_line")
    name, tags, fields, time = match.groups()
    return {
        "name": _unescape(name),
        "tags": {_unescape(key): _unescape(value) for key, value in _TAG.findall(tags)},
        "fields": {_unescape(key): _value(text) for key, text in _FIELD.findall(fields)},
        "timestamp": time and int(time),
    }


def _unescape(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _value(text: str) -> object:
    try:
        return int(text[:-1]) if text.endswith(("i", "u")) else float(text)
    except ValueError:
        return _unescape(text[1:-1]) if text.startswith('"') else _WORDS.get(text, text)
