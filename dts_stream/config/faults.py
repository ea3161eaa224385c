"""Words for a setting that was refused: its key, its value and what it may be."""

import json
from typing import Any, get_args, get_origin

import msgspec
from msgspec import inspect

_PLAIN = {
    inspect.BoolType: "true or false",
    inspect.DateType: "a date such as 2000-01-01",
    inspect.FloatType: "a number",
    inspect.IntType: "a whole number",
    inspect.StrType: "text",
}
_LIMITS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def find_fault(value: object, kind: Any, key: str = "") -> str | None:
    """The first reason why `value` is no `kind`, or None if it is one."""
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        refusal = error
    else:
        return None
    if isinstance(value, dict) and (members := _members(kind, value)):
        for name, given in value.items():
            inner = f"{key}.{name}" if key else name
            if name not in members:
                return f"{inner} is unknown; the choices are {', '.join(members)}"
            if fault := find_fault(given, members[name], inner):
                return fault
        return f"{key}: {refusal}"  # each key is of its type, and the section's own check failed
    if isinstance(value, list) and get_origin(kind) is tuple and _members(get_args(kind)[0], {}):
        faults = (
            find_fault(item, get_args(kind)[0], f"{key}[{n}]") for n, item in enumerate(value)
        )
        return next(filter(None, faults), None)
    # A password that was written in place of its source must not reach a log.
    shown = "not valid" if key.endswith(("password", "token", "secret", "url")) else _shown(value)
    return f"{key} is {shown}, but must be {_choices(inspect.type_info(kind))}"


def _members(kind: Any, value: dict[str, object]) -> dict[str, Any]:
    """The type of each key that a section or a table may have."""
    if get_origin(kind) is dict:
        return dict.fromkeys(value, get_args(kind)[1])
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return {}


def _choices(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return f"one of {', '.join(map(_shown, kind.values))}"
        case inspect.UnionType():
            return " or ".join(_choices(t) for t in kind.types if type(t) is not inspect.NoneType)
        case inspect.VarTupleType():
            return f"a list, each item {_choices(kind.item_type)}"
        case inspect.TupleType():
            return f"[{', '.join(map(_choices, kind.item_types))}]"
        case inspect.DictType():
            return f"a table, each value {_choices(kind.value_type)}"
        case inspect.StructType():
            return f"a table with keys among {', '.join(field.name for field in kind.fields)}"
    limits = [(word, getattr(kind, name, None)) for name, word in _LIMITS.items()]
    bounds = " and ".join(f"{word} {limit:,.10g}" for word, limit in limits if limit is not None)
    return f"{_PLAIN.get(type(kind), 'of another type')} {bounds}".strip()


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:80]
