"""Running the caller's commands on nodes."""

from __future__ import annotations

import codecs
import inspect
import numbers
import shlex
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

import attrs

from raycluster_sdk.cluster.places import check_where
from raycluster_sdk.concurrency import check_timeout, deadline, for_each, now
from raycluster_sdk.config.environment import checked_env
from raycluster_sdk.errors import (
    CommandError,
    CommandTimeoutError,
    ConfigError,
    NotRunningError,
    RayClusterError,
    UnreachableError,
)
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.requests import Command, Sink, Where
from raycluster_sdk.model.secrets import Redactor, secret_values
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.updater.decide.intent import Converge

if TYPE_CHECKING:
    from raycluster_sdk.cluster.handle import ClusterHandle
    from raycluster_sdk.model.state import Node

T = TypeVar("T")
Stream = Literal["stdout", "stderr"]
# Takes the node's name, the stream and a piece of text.
OutputHandler = Callable[[str, Stream, str], Awaitable[object] | object]

MAX_OUTPUT = 16 * 2**20
_ERROR_TAIL = 4000
# As with `ssh`.
_UNREACHABLE_STATUS = 255


@attrs.frozen(repr=False)
class CommandResult:
    """How a command ended, and what it printed.

    A stream is whole. If it was longer than `max_output`, reading it raises `RayClusterError`.

    Attributes:
        exit_code: Its exit status.
        stdout_tail: The end of its standard output, up to `max_output` bytes.
        stderr_tail: The same of its standard error.
    """

    exit_code: int
    stdout_tail: str = attrs.field(alias="stdout")
    stderr_tail: str = attrs.field(alias="stderr")
    _stdout_bytes: bytes = attrs.field(default=b"", kw_only=True, eq=False)
    # The streams that were longer than the limit.
    _cut: tuple[Stream, ...] = attrs.field(default=(), kw_only=True)
    _limit: int = attrs.field(default=MAX_OUTPUT, kw_only=True, eq=False)

    def __repr__(self) -> str:
        stdout, stderr = (
            f"{name}{'_tail' * (name in self._cut)}={text!r}"
            for name, text in (("stdout", self.stdout_tail), ("stderr", self.stderr_tail))
        )
        return f"CommandResult(exit_code={self.exit_code}, {stdout}, {stderr})"

    @property
    def stdout(self) -> str:
        """Its standard output, with bytes that are not UTF-8 replaced."""
        self._require_whole("stdout")
        return self.stdout_tail

    @property
    def stderr(self) -> str:
        """Its standard error, with bytes that are not UTF-8 replaced."""
        self._require_whole("stderr")
        return self.stderr_tail

    @property
    def stdout_bytes(self) -> bytes:
        """Its standard output, exactly."""
        self._require_whole("stdout")
        return self._stdout_bytes

    @property
    def truncated(self) -> bool:
        """Whether a stream was longer than `max_output`, so that only its tail can be read."""
        return bool(self._cut)

    @property
    def ok(self) -> bool:
        """Whether the exit status is 0."""
        return self.exit_code == 0

    def _require_whole(self, stream: Stream) -> None:
        if stream in self._cut:
            mebibytes, rest = divmod(self._limit, 2**20)
            limit = f"{self._limit:,} bytes" if rest or not mebibytes else f"{mebibytes} MiB"
            raise RayClusterError(
                f"the command's {stream} was longer than max_output ({limit}). Pass on_output to"
                f" get all of it as it comes, raise max_output, or read {stream}_tail for its end"
            )


def _byte_count(limit: float | None) -> int:
    if not (limit is None or (isinstance(limit, numbers.Real) and limit >= 0)):
        raise ConfigError(f"max_output must be a number of bytes, not {limit!r}")
    return sys.maxsize if limit is None else int(min(limit, sys.maxsize))


@attrs.frozen
class Request:
    command: str | Sequence[str] = attrs.field(repr=False)
    check: bool = True
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    where: Where = "auto"
    timeout: float | None = None
    on_output: OutputHandler | None = None
    max_output: int = attrs.field(default=MAX_OUTPUT, converter=_byte_count)
    activate: bool = True
    step: str = "command"
    detach: bool = False

    def __attrs_post_init__(self) -> None:
        check_where(self.where)
        check_timeout(self.timeout)
        if not (self.on_output is None or callable(self.on_output)):
            raise ConfigError("on_output must be a function of the node, the stream and the text")


def shell_text(command: str | Sequence[str]) -> str:
    """A string is shell code; a list is a program and its exact arguments."""
    if not isinstance(command, str):
        if not (isinstance(command, Sequence) and all(isinstance(word, str) for word in command)):
            raise ConfigError("a command is a string or a list of strings")
        # Quoting the first word keeps it from being an alias, a keyword or an assignment.
        program = "".join("'" + word.replace("'", "'\"'\"'") + "'" for word in command[:1])
        command = " ".join([program, *map(shlex.quote, command[1:])])
    if not command.strip():
        raise ConfigError("the command is empty")
    return command


async def run_on_named(handle: ClusterHandle, name: str, request: Request) -> CommandResult:
    finding = handle.node(name) if request.where == "host" else handle.named_node(name)
    node, request = await _in_time(finding, name, request)
    return await run_on(handle, node, request)


async def _in_time(finding: Awaitable[T], name: str, request: Request) -> tuple[T, Request]:
    """Finding a node counts against the time-out too. Returns the request with the time left."""

    def too_slow() -> CommandTimeoutError:
        cause = "No shell answered: the host hangs, or a start-up file such as ~/.bashrc does."
        return CommandTimeoutError(name, request.step, "(looking at the node)", None, cause)

    began = now()
    async with deadline(request.timeout, too_slow):
        found = await finding
    left = request.timeout and request.timeout - (now() - began)
    return found, attrs.evolve(request, timeout=left)


async def run_on(handle: ClusterHandle, node: Node, request: Request) -> CommandResult:
    text, env = shell_text(request.command), checked_env(request.env, base=handle.config.env)
    stdout, stderr = Buffer(request.max_output), Buffer(request.max_output)
    both = Buffer(_ERROR_TAIL * 2)

    config = NodeEnvironment.of(node.spec).variables

    def redact(said: str) -> str:
        own = node.state.environment or NodeEnvironment()
        hidden = (*secret_values(own.variables), *own.values.values(), *secret_values(env))
        said = handle.redactor(node.head).plus(*hidden)(said)
        return Redactor(variables=own.variables.items())(said) if own.variables != config else said

    def tail() -> str:
        return redact(both.text())[-_ERROR_TAIL:]

    def too_slow() -> CommandTimeoutError:
        return CommandTimeoutError(node.name, request.step, redact(text), None, tail())

    if node.state.ended and node.state.lease and node.state.lease.released:
        # Its machine may be somebody else's by now.
        raise NotRunningError(f"{node.name} has no machine ({node.state.ended}); call up()")
    command = Command(
        text=text,
        env=env,
        where=request.where,
        detach=request.detach,
        activate=request.activate,
        stdout=_sink(node.name, "stdout", request.on_output, stdout, both),
        stderr=_sink(node.name, "stderr", request.on_output, stderr, both),
    )
    failure = None
    async with deadline(request.timeout, too_slow):
        try:
            status = await handle.provider.driver(node).run(command)
        except CommandError as error:
            shown, said = redact(error.command), redact(error.output)
            failure = CommandError(node.name, error.step, shown, error.exit_code, said)
        except RayClusterError:
            handle.forget()
            raise
    if failure is not None:
        raise failure
    if status != 0 and request.check:
        raise CommandError(node.name, request.step, redact(text), status, tail())
    streams: dict[Stream, Buffer] = {"stdout": stdout, "stderr": stderr}
    return CommandResult(
        status,
        stdout.text(),
        stderr.text(),
        stdout_bytes=bytes(stdout.data),
        cut=tuple(name for name, buffer in streams.items() if buffer.truncated),
        limit=request.max_output,
    )


async def run_on_all(handle: ClusterHandle, request: Request) -> dict[str, CommandResult]:
    """Every node gets to finish before the first error is raised."""
    # The machinery is loaded on use, to keep the library's import quick.
    from raycluster_sdk.updater.decide.select import select

    snapshot, request = await _in_time(handle.snapshot(), "a node", request)
    names = [
        name
        for name in snapshot.specs
        if name in snapshot.members or (name == snapshot.layout.head and snapshot.members)
    ]
    # Between its two sides, a worker has no place to run a command.
    between = {x for x in names if snapshot.handover and x in snapshot.states} - snapshot.elsewhere
    names = [x for x in names if x not in between or snapshot.states[x].has_own_things]
    if request.where == "host" and not snapshot.layout.counted:
        # Hosts are there before `up`.
        names = list(dict.fromkeys((*select(snapshot, Converge()).wanted, *names)))
    if not names:
        raise snapshot.unreachable.get(snapshot.layout.head) or NotRunningError(
            f"cluster {handle.config.cluster_name} is not running; call up()"
        )
    results: dict[str, CommandResult] = {}
    errors = {name: snapshot.unreachable[name] for name in names if name in snapshot.unreachable}

    async def run(name: str) -> None:
        try:
            side = snapshot.side_of(name)
            results[name] = await run_on(handle, side.node(name, side.head_facts()), request)
        except RayClusterError as error:
            errors[name] = error

    await for_each([name for name in names if name not in errors], run)
    for name in filter(errors.__contains__, names):
        if request.check or not isinstance(errors[name], UnreachableError | NotRunningError):
            raise errors[name]
        results[name] = CommandResult(_UNREACHABLE_STATUS, "", f"{errors[name]}\n")
    return {name: results[name] for name in names}


def _sink(node: str, stream: Stream, handler: OutputHandler | None, *buffers: Buffer) -> Sink:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    async def take(chunk: bytes) -> None:
        for buffer in buffers:
            await buffer(chunk)
        if handler is not None and (text := decoder.decode(chunk)):
            outcome = handler(node, stream, text)
            if inspect.isawaitable(outcome):
                await outcome

    return take
