"""From YAML text to plain values that remember their lines.

Values are built straight from the parser's events, so that the limits hold before anything is
expanded, and no message of the YAML library can quote a secret.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from raycluster_sdk.config.findings import Finding, Invalid, KeyPath
from raycluster_sdk.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY
from raycluster_sdk.config.scalars import UNFILLED, Unquoted
from raycluster_sdk.config.syntax import explain

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG = "tag:yaml.org,2002:"
_TAGS = (
    None,
    "!",
    *(_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq")),
)
_DECIMAL = re.compile(r"[-+]?(?:0|[1-9][0-9_]*)")
_EXPONENT = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?[eE][-+]?[0-9]+")


class _Table(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str | int, int] = {}


class _Items(list[Any]):
    def __init__(self) -> None:
        self.lines: dict[str | int, int] = {}


def parse(text: str, notices: list[Finding]) -> Any:
    """The file's one document."""
    try:
        documents = list(_Reader(text, notices).documents())
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        failure = explain(error, text)
    else:
        if not documents:
            raise Invalid("the file is empty; a config needs at least a provider section")
        manifests = (each for _, each in documents if isinstance(each, dict))
        manifest = next(
            (each for each in manifests if "apiVersion" in each and "kind" in each), None
        )
        if manifest or len(documents) == 1:
            return manifest or documents[0][1]
        failure = Finding(
            (), "a second YAML document starts here; keep one to a file", line=documents[1][0]
        )
    # Raised out here so that it does not carry the parser's error, which quotes the file.
    raise Invalid([failure])


def line_of(document: object, path: KeyPath) -> int:
    """The line of a key or, where it is missing, of the nearest section around it."""
    line, value = 1, document
    for key in path:
        if not isinstance(value, _Table | _Items) or key not in value.lines:
            break
        line, value = value.lines[key], value[key]  # type: ignore[index]
    return line


class _Reader:
    def __init__(self, text: str, notices: list[Finding]) -> None:
        self.notices = notices
        self.loader: Any = _LOADER(text)
        self.anchors: dict[str, Any] = {}
        self.values = 0

    def documents(self) -> Iterator[tuple[int, Any]]:
        while self.loader.check_event():
            event = self.loader.get_event()
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(self.loader.get_event(), ())
                if value is not None:
                    yield _line(event), value

    def _value(self, event: Any, path: KeyPath) -> Any:
        self._spend(1, event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _refusal(
                    event,
                    path,
                    "this alias has no anchor before it, or is inside its own; "
                    "quote text that starts with *",
                )
            return self.anchors[event.anchor or ""]
        if event.tag not in _TAGS:
            raise _refusal(
                event, path, "YAML tags are not supported; quote text that starts with !"
            )
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, path)
        elif len(path) >= MAX_DEPTH:
            raise _refusal(event, (), TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = _Items()
            while not isinstance(item := self.loader.get_event(), yaml.SequenceEndEvent):
                value.lines[len(value)] = _line(item)
                value.append(self._value(item, (*path, len(value))))
        else:
            value = self._table(path, bool(event.flow_style))
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _spend(self, values: int, event: Any) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise _refusal(event, (), TOO_MANY)

    def _table(self, path: KeyPath, in_braces: bool) -> _Table:
        own, table = _Table(), _Table()
        while not isinstance(event := self.loader.get_event(), yaml.MappingEndEvent):
            key = self._key(event, path)
            following = self.loader.get_event()
            if in_braces and _is_missing(following, event):
                if own and (path[-1:] == ("env",) or "pass" in next(reversed(own))):
                    # The stray key would be the rest of a secret, so it is not named.
                    raise _refusal(event, path, "a comma cuts a value in two here; quote the value")
                alone = not own and self.loader.check_event(yaml.MappingEndEvent)
                if alone and key.isidentifier() and path[-1:] != ("worker_groups",):
                    raise _refusal(event, path, UNFILLED)
            value = self._value(following, (*path, key))
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style:
                self._merge(table, value, event, path)
                continue
            if key in own:
                message = (
                    f"duplicate key, on line {own.lines[key]} and line {_line(event)}; "
                    "the later one is used"
                )
                self.notices.append(Finding((*path, key), message, line=_line(event)))
            own[key], own.lines[key] = value, _line(event)
        table.update(own)
        table.lines.update(own.lines)
        return table

    def _key(self, event: Any, path: KeyPath) -> str:
        if isinstance(event, yaml.MappingStartEvent):
            raise _refusal(event, path, UNFILLED)
        key = None if isinstance(event, yaml.SequenceStartEvent) else self._value(event, path)
        if isinstance(event, yaml.ScalarEvent):
            return str(event.value)
        if not isinstance(key, str):
            raise _refusal(event, path, "a key must be text")
        return str.__str__(key)

    def _merge(self, table: _Table, value: Any, event: Any, path: KeyPath) -> None:
        for source in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(source, _Table):
                raise _refusal(event, path, "<< merges only a mapping or a list of mappings")
            self._spend(len(source) + 1, event)
            table.update(source)
            table.lines.update(source.lines)

    def _scalar(self, event: Any, path: KeyPath) -> Any:
        text, tag = event.value, event.tag
        if tag == "!" and not event.style:
            raise _refusal(event, path, "YAML would drop the leading !; quote the text")
        if tag in (None, "!"):
            if event.style:
                return text
            tag = self.loader.resolve(yaml.ScalarNode, text, (True, False))
        kind = tag.removeprefix(_TAG)
        if kind == "null":
            return None
        if kind not in ("bool", "int", "float") and (event.tag or not _EXPONENT.fullmatch(text)):
            return text
        scalar = Unquoted(text)
        scalar.value, scalar.exact = None, False
        with contextlib.suppress(ValueError, KeyError, IndexError):
            self._interpret(scalar, kind)
        return scalar

    def _interpret(self, scalar: Unquoted, kind: str) -> None:
        node = yaml.ScalarNode(_TAG + kind, str(scalar))
        if kind == "bool":
            scalar.value, scalar.exact = self.loader.construct_yaml_bool(node), True
        elif ":" in scalar:
            return
        elif kind == "int":
            value = self.loader.construct_yaml_int(node)
            octal = scalar.lstrip("+-").replace("_", "").isdigit() and value != int(scalar)
            scalar.value = None if octal else value
            scalar.exact = _DECIMAL.fullmatch(scalar) is not None
        else:
            scalar.value = self.loader.construct_yaml_float(node)
            scalar.exact = kind == "float" and scalar.replace(".0e", "e") == repr(scalar.value)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _refusal(event: Any, path: KeyPath, message: str) -> Invalid:
    return Invalid([Finding(path, message, line=_line(event))])


def _is_missing(value: Any, key: Any) -> bool:
    """Whether a key in braces stands alone, as `b` does in `{a: 1,b}`."""
    empty = isinstance(value, yaml.ScalarEvent) and not value.value and not value.style
    return empty and value.start_mark.index == key.end_mark.index
