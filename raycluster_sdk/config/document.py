"""From YAML text to plain values that remember their lines.

PyYAML resolves anchors, aliases and types. The limits hold before anything is expanded, and no
message of PyYAML is passed on as it is, since it could quote a secret.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.resolver import Resolver

from raycluster_sdk.config.findings import Finding, Invalid, KeyPath
from raycluster_sdk.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY
from raycluster_sdk.config.scalars import UNFILLED, Unquoted
from raycluster_sdk.config.syntax import explain
from raycluster_sdk.config.textfile import NOT_UTF_8, UNDECODED

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG = "tag:yaml.org,2002:"
_TAGS = (
    None,
    "!",
    *(_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq")),
)
_MAY_BE_SECRET = re.compile("pass|^text$")
_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")
_DECIMAL = re.compile(r"[-+]?(?:0|[1-9][0-9_]*)")
_EXPONENT = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?[eE][-+]?[0-9]+$")


class _Table(dict[str, Any]):
    lines: dict[Any, int]


class _Items(list[Any]):
    lines: dict[Any, int]


def parse(text: str, faults: list[Finding], notices: list[Finding]) -> Any:
    """The file's one document."""
    documents = parse_all(text, faults, notices)
    if not documents:
        raise Invalid("the file is empty; a config needs at least a provider section")
    manifests = (each for _, each in documents if isinstance(each, dict))
    manifest = next((each for each in manifests if "apiVersion" in each and "kind" in each), None)
    if manifest or len(documents) == 1:
        return manifest or documents[0][1]
    message = "a second YAML document starts here; keep one to a file"
    raise Invalid([Finding((), message, line=documents[1][0])])


def parse_all(text: str, faults: list[Finding], notices: list[Finding]) -> list[tuple[int, Any]]:
    """Each document that is not empty, after its first line. Reading goes on past `faults`."""
    try:
        return list(_Reader(text, faults, notices).documents())
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        failure = explain(error, text)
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


class _Reader(Composer, SafeConstructor, Resolver):
    """PyYAML's own loader, with our limits, refusals and types.

    It composes in Python, on the events of the fastest parser, since libyaml's composer has no
    place for a limit.
    """

    def __init__(self, text: str, faults: list[Finding], notices: list[Finding]) -> None:
        for base in (Composer, SafeConstructor, Resolver):
            base.__init__(self)
        parser: Any = _LOADER(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event = parser.get_event
        self._faults, self._notices = faults, notices
        self._rows = [*_LINE_BREAK.split(text), ""] if UNDECODED in text else []
        self._path: KeyPath = ()
        self._values = 0

    def documents(self) -> Iterator[tuple[int, Any]]:
        while self.check_node():
            line = _line(self.peek_event())
            if (value := self.construct_document(self.get_node())) is not None:
                yield line, value

    def compose_node(self, parent: Any, index: Any) -> Any:
        """`index` is a list item's number or a value's key node. For a key, it is None."""
        around, event = self._path, self.peek_event()
        if index is not None:
            self._path = (*around, index if isinstance(index, int) else index.value)
        self._admit(event)
        # An anchor counts from the end of its value: nothing can then contain itself, and a later
        # anchor may take over a name, which YAML allows and PyYAML would refuse.
        anchor = None
        if not isinstance(event, yaml.AliasEvent):
            anchor, event.anchor = event.anchor, None
        node = super().compose_node(parent, index)
        if anchor:
            self.anchors[anchor] = node
        self._path = around
        if isinstance(index, yaml.Node) and parent.flow_style and _stands_alone(index, node):
            self._check_lone_key(index, parent.value)
        return self._as_key(node, event) if parent is not None and index is None else node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                merged |= self._to_merge(key, value)
                continue
            if key.value in own:
                self._judge_duplicate(own[key.value], key, value)
            own[key.value] = key, value
        node.value = list((merged | own).values())
        return node

    def _judge_duplicate(self, pair: Any, key: Any, later: Any) -> None:
        """YAML keeps the later value, which is a slip unless nothing is lost by it."""
        first, earlier = pair
        harmless = not earlier.value or earlier.tag == _TAG + "null" or self._same(earlier, later)
        found, outcome = (
            (self._notices, "the later one is used")
            if harmless
            else (self._faults, "the first value would be lost, so merge them or remove one")
        )
        message = f"duplicate key, on line {_line(first)} and line {_line(key)}; {outcome}"
        found.append(Finding((*self._path, key.value), message, line=_line(key)))

    def _same(self, one: Any, other: Any) -> bool:
        self._spend(1, other)
        if type(one) is not type(other):
            return False
        if isinstance(one, yaml.ScalarNode):
            values = [self.construct_located(each) for each in (one, other)]
            if one.tag == other.tag == _TAG + "bool":
                values = [each.value for each in values]
            return bool(values[0] == values[1])
        parts = [one.value, other.value]
        if isinstance(one, yaml.MappingNode):
            in_order = (sorted(each, key=lambda pair: pair[0].value) for each in parts)
            parts = [[node for pair in each for node in pair] for each in in_order]
        return len(parts[0]) == len(parts[1]) and all(map(self._same, *parts))

    def _admit(self, event: Any) -> None:
        self._spend(1, event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._refusal(
                    event,
                    "this alias has no anchor before it, or is inside its own; "
                    "quote text that starts with *",
                )
            return
        if event.tag not in _TAGS:
            raise self._refusal(event, "YAML tags are not supported; quote text that starts with !")
        if not isinstance(event, yaml.ScalarEvent):
            if len(self._path) >= MAX_DEPTH:
                raise Invalid([Finding((), TOO_DEEP, line=_line(event))])
        elif event.tag == "!":
            if not event.style:
                raise self._refusal(event, "YAML would drop the leading !; quote the text")
            event.tag = _TAG + "str"
        if self._rows and UNDECODED in getattr(event, "value", ""):
            # No row has it if it was written as an escape.
            rows = range(event.start_mark.line, event.end_mark.line + 1)
            if line := next((n + 1 for n in rows if UNDECODED in self._rows[n]), None):
                raise Invalid([Finding(self._path, NOT_UTF_8, line=line)])

    def _to_merge(self, key: Any, value: Any) -> dict[str, Any]:
        """PyYAML's own merging has no limit, and some releases drop all but the last `<<`."""
        pairs: dict[str, Any] = {}
        for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
            if not isinstance(source, yaml.MappingNode):
                raise self._refusal(key, "<< merges only a mapping or a list of mappings")
            self._spend(len(source.value) + 1, key)
            pairs |= {pair[0].value: pair for pair in source.value}
        return pairs

    def _as_key(self, node: Any, event: Any) -> yaml.ScalarNode:
        """Every key is text, so that `ON` and `~` stay as they are written."""
        if not isinstance(node, yaml.ScalarNode):
            in_braces = isinstance(event, yaml.MappingStartEvent)
            raise self._refusal(event, UNFILLED if in_braces else "a key must be text")
        merges = node.value == "<<" and isinstance(event, yaml.ScalarEvent) and not event.style
        tag = _TAG + ("merge" if merges else "str")
        return yaml.ScalarNode(tag, node.value, event.start_mark, event.end_mark)

    def _check_lone_key(self, key: Any, before: list[Any]) -> None:
        """A key with no colon in braces, as `b` in `{a: 1,b}`, is a slip or a placeholder."""
        if before and (self._path[-1:] == ("env",) or _MAY_BE_SECRET.search(before[-1][0].value)):
            # The key would be the rest of a secret, so it is not named.
            raise self._refusal(key, "a comma cuts a value in two here; quote the value")
        alone = not before and self.check_event(yaml.MappingEndEvent)
        if alone and key.value.isidentifier() and self._path[-1:] != ("worker_groups",):
            raise self._refusal(key, UNFILLED)

    def _spend(self, values: int, at: Any) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise Invalid([Finding((), TOO_MANY, line=_line(at))])

    def _refusal(self, at: Any, message: str) -> Invalid:
        return Invalid([Finding(self._path, message, line=_line(at))])

    def construct_located(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            table = _Table(self.construct_pairs(node))
            table.lines = {key.value: _line(key) for key, _ in node.value}
            return table
        if isinstance(node, yaml.SequenceNode):
            items = _Items(self.construct_sequence(node))
            items.lines = dict(enumerate(map(_line, node.value)))
            return items
        kind = node.tag.removeprefix(_TAG)
        if kind not in ("bool", "int", "float", "exponent"):
            return None if kind == "null" else node.value
        scalar = Unquoted(node.value)
        scalar.value, scalar.exact = None, False
        with contextlib.suppress(ValueError, KeyError, IndexError):
            self._interpret(scalar, kind)
        return scalar

    def _interpret(self, scalar: Unquoted, kind: str) -> None:
        node = yaml.ScalarNode(_TAG + kind, str(scalar))
        if kind == "bool":
            scalar.value, scalar.exact = self.construct_yaml_bool(node), True
        elif ":" in scalar:
            return
        elif kind == "int":
            value = self.construct_yaml_int(node)
            octal = scalar.lstrip("+-").replace("_", "").isdigit() and value != int(scalar)
            scalar.value = None if octal else value
            scalar.exact = _DECIMAL.fullmatch(scalar) is not None
        else:
            scalar.value = self.construct_yaml_float(node)
            scalar.exact = kind == "float" and scalar.replace(".0e", "e") == repr(scalar.value)


_Reader.yaml_constructors = {None: _Reader.construct_located}
# YAML 1.1 wants a dot and a sign in `1e9`, which people leave out.
_Reader.add_implicit_resolver(_TAG + "exponent", _EXPONENT, list("-+0123456789"))


def _line(at: Any) -> int:
    return int(at.start_mark.line) + 1


def _stands_alone(key: Any, value: Any) -> bool:
    empty = isinstance(value, yaml.ScalarNode) and not value.value and not value.style
    return empty and value.start_mark.index == key.end_mark.index
