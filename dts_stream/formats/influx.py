"""Influx line protocol, read into the shape of Telegraf's JSON."""

import re
from typing import Any

from dts_stream.formats.times import Refused

# Possessive repeats keep the match linear in the length of the line. In a name, a backslash that
# escapes nothing is an ordinary character.
_MEASUREMENT = r"(?:[^\\, \n]++|\\[, ]?+)++"
_NAME = r"(?:[^\\,= \n]++|\\[,= ]?+)++"
_VALUE = r'"(?:[^"\\]++|\\[\s\S])*+"|[^", \r\n]*+'
_PAIR = rf"{_NAME}=(?:{_VALUE})"
_LINE = re.compile(
    rf"({_MEASUREMENT})((?:,{_NAME}={_NAME})*+) ++({_PAIR}(?:,{_PAIR})*+)"
    r"(?: ++(-?[0-9]{1,19}))?[ \t\r]*+(?=\n|\Z)"
)
_START = re.compile(r"^[ \t\r]*+(?=[^#\n])", re.MULTILINE)
_TAG = re.compile(rf",({_NAME})=({_NAME})")
_FIELD = re.compile(rf"({_NAME})=({_VALUE})")
_IN_MEASUREMENT, _IN_NAME, _IN_TEXT = (re.compile(rf"\\([{c}])") for c in (", ", ",= ", r'"\\'))
_WORDS = dict.fromkeys(("t", "T", "true", "True", "TRUE"), True)
_WORDS |= dict.fromkeys(("f", "F", "false", "False", "FALSE"), False)
_MOST_SEARCHES = 16  # in vain for a string's end on a later line, as each may read all the rest


def lines(payload: bytes | str) -> list[str]:
    """The lines of a message that are not blank or comments. A string may hold newlines."""
    try:
        text = payload if isinstance(payload, str) else payload.decode()
    except UnicodeDecodeError:
        raise Refused("bad_line") from None
    found, end, searches = [], 0, 0
    while opening := _START.search(text, end):
        start = opening.end()
        end = newline if (newline := text.find("\n", start)) >= 0 else len(text)
        if searches < _MOST_SEARCHES and text.find('"', start, end) >= 0:
            whole = _LINE.match(text, start)
            end, searches = (whole.end(), searches) if whole else (end, searches + 1)
        found.append(text[start:end])
    return found


def parse_line(line: str) -> dict[str, Any]:
    if not (match := _LINE.fullmatch(line)):
        raise Refused("bad_line")
    name, tags, fields, time = match.groups()
    return {
        "name": _unescape(name, _IN_MEASUREMENT),
        "tags": {_unescape(key): _unescape(value) for key, value in _TAG.findall(tags)},
        "fields": {_unescape(key): _value(text) for key, text in _FIELD.findall(fields)},
        "timestamp": time and int(time),
    }


def _unescape(text: str, escape: re.Pattern[str] = _IN_NAME) -> str:
    return escape.sub(r"\1", text) if "\\" in text else text


def _value(text: str) -> object:
    try:
        return int(text[:-1]) if text.endswith(("i", "u")) else float(text)
    except ValueError:
        return _unescape(text[1:-1], _IN_TEXT) if text.startswith('"') else _WORDS.get(text, text)
