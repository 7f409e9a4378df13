"""The environment that a node was set up and started with, and the stored form of that."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import attrs

from raycluster_sdk.config.model import FromEnv
from raycluster_sdk.config.python_env import has_python_env
from raycluster_sdk.config.variables import env_of
from raycluster_sdk.errors import FormatError
from raycluster_sdk.model.memory import decode_line, encode_line
from raycluster_sdk.model.spec import NodeSpec


@attrs.frozen(kw_only=True)
class NodeEnvironment:
    """What surrounds a command where Ray runs.

    Attributes:
        variables: Those that the config spells out.
        passed: The names of those that came from a caller.
        values: Their values, as far as they are known. A node has them in Ray's processes only.
        activate: Shell code to put before commands.
        shared_storage: Where jobs keep what all nodes must see.
        python_env: Whether commands run in a Python environment of ours.
    """

    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    passed: tuple[str, ...] = ()
    values: Mapping[str, str] = attrs.field(factory=dict, repr=False, eq=False)
    activate: str | None = attrs.field(default=None, repr=False)
    shared_storage: str | None = attrs.field(default=None, repr=False)
    python_env: bool = False

    @classmethod
    def of(cls, spec: NodeSpec) -> NodeEnvironment:
        """The one that the config wants."""
        settings = spec.settings
        written = env_of(spec.config, settings.group)
        passed = sorted(name for name, value in written.items() if isinstance(value, FromEnv))
        return cls(
            variables={name: text for name, text in settings.env.items() if name not in passed},
            passed=tuple(passed),
            values={name: settings.env[name] for name in passed if name in settings.env},
            activate=settings.activate,
            shared_storage=settings.shared_storage,
            python_env=has_python_env(spec.config, settings.group),
        )

    def encode(self) -> str:
        """The first line tells a shell which variables to look up in Ray's processes."""
        return f"{' '.join(self.passed)}\n{encode_line(self, values={}).decode()}"

    @classmethod
    def decode(cls, text: str, values: Mapping[str, str]) -> NodeEnvironment | None:
        """None if it cannot be read, which must not hide the rest of a node."""
        line = text.partition("\n")[2].encode(errors="replace")
        with contextlib.suppress(FormatError):
            if found := decode_line(line, cls, "the environment"):
                return attrs.evolve(found, values=values)
        return None
