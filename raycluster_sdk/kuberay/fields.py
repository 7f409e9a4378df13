"""Reading a manifest field by field, so that every problem and every unread key is reported."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import attrs

from raycluster_sdk.config import scalars
from raycluster_sdk.config.document import line_of
from raycluster_sdk.config.findings import Finding, Invalid, KeyPath, closest
from raycluster_sdk.config.limits import MAX_CHARACTERS, MAX_VALUES, TOO_MANY

T = TypeVar("T")

# Keys that only place, watch or expose a pod, wherever they stand.
_KUBERNETES_ONLY = """
    activeDeadlineSeconds affinity annotations appArmorProfile automountServiceAccountToken
    dnsConfig dnsPolicy enableIngress enableServiceLinks ephemeralContainers fsGroupChangePolicy
    headService headServiceAnnotations historyServerOptions hostIP hostname hostnameOverride
    hostUsers imagePullSecrets ingressOptions labels livenessProbe managedBy mountPropagation
    nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName procMount
    readinessGates readinessProbe recursiveReadOnly resizePolicy restartPolicy restartPolicyRules
    runAsNonRoot runtimeClassName scaleStrategy schedulerName schedulingGates schedulingGroup
    seLinuxChangePolicy seLinuxOptions serviceAccount serviceAccountName serviceType
    setHostnameAsFQDN shareProcessNamespace startupProbe stdin stdinOnce stopSignal subdomain
    supplementalGroupsPolicy terminationMessagePath terminationMessagePolicy tolerations
    topologySpreadConstraints tty upgradeStrategy windowsOptions
"""
_IGNORED = frozenset(_KUBERNETES_ONLY.split())
VARIABLE = re.compile(r"\$\$|\$\{(?P<braced>[A-Za-z_]\w*)\}|\$(?P<bare>[A-Za-z_]\w*)", re.ASCII)
_QUANTITY = re.compile(
    r"\+?([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:([KMGTPE])i|([numkMGTPE])|[eE]([-+]?[0-9]{1,2}))?"
)
_EXPONENTS = dict(zip("numkMGTPE", (-9, -6, -3, 3, 6, 9, 12, 15, 18), strict=True))


@attrs.define
class Reading:
    """What one load has found so far."""

    variables: Mapping[str, str] = attrs.field(repr=False)
    notices: list[Finding]
    faults: list[Finding] = attrs.Factory(list)
    # What means nothing outside Kubernetes, in the order in which it was met.
    ignored: dict[str, None] = attrs.Factory(dict)
    # The documents that are not Kubernetes objects.
    strays: list[Field] = attrs.Factory(list)
    _failed: set[tuple[int, KeyPath]] = attrs.Factory(set)
    _missing: dict[tuple[str, str], tuple[Field, str, dict[str, None]]] = attrs.Factory(dict)
    _asked: dict[tuple[int, KeyPath], tuple[Field, set[str]]] = attrs.Factory(dict)
    _values: int = 0
    _characters: int = 0

    def spend(self, text: str | bytes) -> None:
        """References multiply what a file holds, as aliases do, so the same limits apply."""
        self._values += 1
        self._characters += len(text)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise Invalid(TOO_MANY.replace("aliases", "references"))

    def miss(
        self, at: Field, what: str, argument: str, name: str, keys: Iterable[str] = ()
    ) -> None:
        """Note something that an argument must supply. Each is reported once, with all its keys."""
        if argument == "variables" or not at.failed:
            self._missing.setdefault((argument, name), (at, what, {}))[2].update(
                dict.fromkeys(keys)
            )
        self._failed.add(at.place)

    def finish(self) -> None:
        """Add what can only be told once everything has been read."""
        for (argument, name), (at, what, keys) in self._missing.items():
            value = "{" + ", ".join(f"{key!r}: ..." for key in keys) + "}" if keys else "..."
            self.faults.append(at.finding(f"{what}; pass {argument}={{{name!r}: {value}}}"))
        known = {key for _, asked in self._asked.values() for key in asked}
        for field, asked in list(self._asked.values()):
            for key in [] if "*" in asked else [key for key in field.value if key not in asked]:
                self._judge_unread(field.child(key), key, asked, known)
        for stray in self.strays:
            if isinstance(stray.value, dict) and not known.isdisjoint(stray.value):
                stray.fail("a --- seems to cut this off from its object; remove it, or add kind")
            else:
                stray.warn("ignored: this document is not a Kubernetes object")

    def _judge_unread(self, field: Field, key: str, asked: set[str], known: set[str]) -> None:
        if key in _IGNORED:
            self.ignored.update({key: None} if field else {})
        elif meant := closest(key, asked - field.siblings):
            self.faults.append(field.finding(f"unknown key; did you mean {meant!r}?"))
        elif key in known and field:
            # Beside a key that is at fault, it probably stands for that one.
            if self._failed.isdisjoint((field.document, (*field.path[:-1], x)) for x in asked):
                self.faults.append(field.finding("unknown key here; check its indentation"))
        else:
            field.warn("ignored: this key is not known here")


@attrs.frozen(eq=False, repr=False)
class Field:
    """A value with its place. A reader that fails notes the problem and returns a default."""

    reading: Reading
    value: Any
    # The number of its document.
    document: int
    path: KeyPath = ()
    line: int = 1
    parent: Field | None = None

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    @property
    def place(self) -> tuple[int, KeyPath]:
        return self.document, self.path

    @property
    def siblings(self) -> set[str]:
        return set(self.parent.value) if self.parent else set()

    @property
    def failed(self) -> bool:
        """Whether it, or something around it, is at fault. More about it would only mislead."""
        return self.place in self.reading._failed or (
            self.parent is not None and self.parent.failed
        )

    def finding(self, message: str) -> Finding:
        return Finding(self.path, message, line=self.line)

    def fail(self, message: str) -> None:
        if not self.failed:
            self.reading._failed.add(self.place)
            self.reading.faults.append(self.finding(message))

    def warn(self, message: str) -> None:
        self.reading.notices.append(self.finding(message))

    def child(self, key: str | int) -> Field:
        there = key in self.value if isinstance(self.value, dict) else isinstance(key, int)
        value, line = (self.value[key], line_of(self.value, (key,))) if there else (None, self.line)
        return Field(self.reading, value, self.document, (*self.path, key), line, self)

    def __getitem__(self, key: str) -> Field:
        if self._is(dict, "a mapping"):
            self.reading._asked.setdefault(self.place, (self, set()))[1].add(key)
        return self.child(key)

    def accept(self, *keys: str) -> None:
        """Pass over keys that need no translation; `*` stands for all."""
        for key in keys:
            self[key]

    def ignore(self, *keys: str) -> None:
        """Name these keys, if they are set, among what only Kubernetes has a use for."""
        for key in keys:
            if self[key]:
                self.reading.ignored[f"{self.path[-1]}.{key}"] = None

    def required(self) -> Field:
        if not self:
            self.fail("this key is required")
        return self

    def items(self) -> list[Field]:
        return list(map(self.child, range(len(self.value)))) if self._is(list, "a list") else []

    def entries(self) -> dict[str, Field]:
        if not self._is(dict, "a mapping"):
            return {}
        return {
            key: self.child(key)
            for key in self.value
            if self._read(scalars.text, key, None) is not None
        }

    def raw(self) -> str:
        """Text for a shell or a file, where only the variables that were given are replaced."""
        return self._substitute(lambda _: False)

    def data(self) -> str:
        """Text that may hold a plain `$`. A variable has braces, or is all of it."""
        return self._substitute(lambda found: bool(found["braced"]) or _is_all(found))

    def text(self, default: str = "") -> str:
        """A name or a number, in which any `$NAME` is a variable."""
        return self._substitute(lambda _: True) or default

    def choice(self, *choices: str) -> str:
        """Empty if it is left out."""
        text = self.text()
        return text and self._read(lambda it: scalars.choice(it, choices), text, "")

    def boolean(self) -> bool:
        if isinstance(self.value, scalars.Unquoted):
            return self._read(scalars.boolean, self.value, False)
        return self.choice("true", "false") == "true"

    def integer(self, default: int = 0) -> int:
        text = self.text()
        if re.fullmatch("0|[1-9][0-9]{0,17}", text):
            return int(text)
        if text:
            self.fail("expected a whole number, 0 or more")
        return default

    def mode(self, default: str = "644") -> str:
        """Permissions as octal digits. As in Kubernetes, 420 is 0644."""
        text = self.text()
        if re.fullmatch("0o?[0-7]{1,4}|0|[1-9][0-9]{0,2}", text):
            bits = int(text, 8 if text[0] == "0" else 10)
            if bits <= 0o777:
                return f"{bits:03o}"
        if text:
            self.fail("expected permissions from 0 to 0777")
        return default

    def quantity(self) -> Fraction:
        text = self.text("0")
        if match := _QUANTITY.fullmatch(text):
            number, binary, decimal, exponent = match.groups("")
            amount: Fraction = Fraction(number) * 1024 ** " KMGTPE".index(binary or " ")
            amount *= Fraction(10) ** int(exponent or _EXPONENTS.get(decimal, 0))
            if amount < 2**62:
                return amount
        self.fail("expected a quantity such as 2, 500m or 4Gi")
        return Fraction(0)

    def size(self) -> int:
        """A quantity of bytes."""
        amount, text = self.quantity(), self.text()
        # Kubernetes itself writes 0.1Gi as 107374182400m, so only a tiny amount is a slip.
        if text.endswith("m") and 0 < amount < 2**20:
            self.fail(f"m means thousandths of a byte to Kubernetes; did you mean {text[:-1]}Mi?")
        return math.ceil(amount)

    def _is(self, kind: type, wanted: str) -> bool:
        if self.value is not None and not isinstance(self.value, kind):
            self.fail(f"expected {wanted}, got {scalars.describe(self.value)}")
        return isinstance(self.value, kind)

    def _read(self, read: Callable[[Any], T], value: object, default: T) -> T:
        try:
            return read(value)
        except Invalid as invalid:
            self.fail(invalid.findings[0].message)
            return default

    def _substitute(self, is_needed: Callable[[re.Match[str]], bool]) -> str:
        """Values are replaced after parsing, so that none can become YAML."""
        reading = self.reading

        def replace(found: re.Match[str]) -> str:
            name = found["braced"] or found["bare"]
            if name in reading.variables:
                reading.spend(reading.variables[name])
                return reading.variables[name]
            if name and is_needed(found):
                reading.miss(self, f"the variable {name} has no value", "variables", name)
            return found[0]

        written = "" if self.value is None else self._read(scalars.text, self.value, "")
        if written:
            reading.spend(written)
        return VARIABLE.sub(replace, written)


def _is_all(found: re.Match[str]) -> bool:
    # Upper case only, since a password may begin with a dollar sign.
    return found[0] == found.string and found[0].isupper()
