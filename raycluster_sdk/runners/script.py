"""Running bash scripts through any runner, exactly and privately.

The script travels on standard input, so it is on no command line. Its output is framed by marks,
which cut off whatever a login shell prints and prove that the script ran to its end.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import shlex
from collections.abc import AsyncIterable, AsyncIterator
from importlib import resources

from raycluster_sdk.errors import CommandError, ConfigError, UnreachableError
from raycluster_sdk.model.requests import Sink, discard
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.streams import Buffer

# The input begins with this. A shell that a start-up file has put in our place exits on it instead
# of running the script, and if a start-up file has read some of the input, it is not whole.
_GUARD = b"exit 97\n" * 3 + b"exit 97;"
# Reads exactly the script's bytes, and leaves the rest of the input to the script.
_BOOTSTRAP = (
    f'LC_ALL=C read -r -N {len(_GUARD)} _rc_guard; [[ $_rc_guard == exit*"exit 97;" ]] || exit 96;'
    ' LC_ALL=C read -r -N "$1" _rc_script && shift && eval "$_rc_script"'
)
_STARTUP_FILE = "A start-up file of the login shell, such as ~/.bashrc,"
_STARTUP_FAULTS = {
    96: f"{_STARTUP_FILE} reads input. It must not do so without a terminal (`[ -t 0 ]`).",
    97: f"{_STARTUP_FILE} runs another shell. It must not do so without a terminal (`[ -t 0 ]`).",
}
ERROR_TAIL = 4000
# Under sshd bash would read ~/.bashrc, which the login shell has just done.
_RUN_INPUT = ("bash", "--norc", "-c", _BOOTSTRAP, "raycluster")


@functools.cache
def load_script(package: str, name: str) -> str:
    """The text of `scripts/<name>.sh` in one of our packages."""
    return (resources.files(f"raycluster_sdk.{package}") / "scripts" / f"{name}.sh").read_text()


def script_with(package: str, name: str, /, **variables: object) -> str:
    """The same, after assignments of the variables that the script reads."""
    assignments = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in variables.items())
    return assignments + load_script(package, name)


class _BothEnded(Exception):
    """Stops the runner early: a background process may hold the pipes open for ever."""


class Frame:
    """Passes on what lies between the opening and the closing mark of one stream."""

    def __init__(self, mark: bytes, sink: Sink, before: Sink = discard) -> None:
        self._opening, self._closing = mark + b"<", mark + b">"
        self._sink = sink
        self._also_before = before
        self._held = b""
        self.before = Buffer(ERROR_TAIL)
        self.opened = False
        self.status: int | None = None

    async def take(self, chunk: bytes) -> None:
        if self.status is not None:
            return
        data, self._held = self._held + chunk, b""
        if not self.opened:
            noise, found, data = data.partition(self._opening)
            if not found:
                await self._pass(noise, self._opening, self._take_noise)
                return
            await self._take_noise(noise)
            self.opened = True
        output, found, rest = data.partition(self._closing)
        if not found:
            await self._pass(output, self._closing, self._sink)
            return
        if output:
            await self._sink(output)
        if len(rest) < 3:
            self._held = found + rest
        else:
            self.status = int(rest[:3])

    async def _take_noise(self, chunk: bytes) -> None:
        await self.before(chunk)
        await self._also_before(chunk)

    async def _pass(self, data: bytes, mark: bytes, sink: Sink) -> None:
        start = data.rfind(mark[:1], -len(mark))
        if start >= 0 and mark.startswith(data[start:]):
            data, self._held = data[:start], data[start:]
        if data:
            await sink(data)


async def stream_script(
    runner: CommandRunner,
    node: str,
    script: str,
    stdout: Sink,
    stderr: Sink,
    stdin: AsyncIterable[bytes] | None = None,
    *,
    framed: bool = True,
    before: Sink = discard,
) -> int:
    """Run `script` and return its exit status.

    Unless `framed`, the script itself calls `_rc_open` and `_rc_close STATUS`. What is printed
    before the opening mark goes to `before`.
    """
    if "\0" in script:
        raise ConfigError(f"{node}: a command, path or value contains a NUL character; remove it")
    mark = secrets.token_hex(8)
    opening, closing = f"printf '\\036{mark}<'", f"printf '\\036{mark}>%03d' \"$1\""
    functions = f"_rc_open() {{ {opening}; {opening} >&2; }}\n"
    functions += f"_rc_close() {{ {closing}; {closing} >&2; }}\n"
    body = script
    if framed:
        # In a variable, a syntax error is only the script's failure, and bash does not quote the
        # script when it reports a signal.
        body = f'_rc_body={shlex.quote(script)}\n_rc_open\n(eval "$_rc_body")\n_rc_close $?'
    payload = (functions + body).encode(errors="surrogateescape")
    frames = [Frame(f"\x1e{mark}".encode(), sink, before) for sink in (stdout, stderr)]

    async def source() -> AsyncIterator[bytes]:
        yield _GUARD + payload
        if stdin is not None:
            async for chunk in stdin:
                yield chunk

    def receiver(frame: Frame) -> Sink:
        async def receive(chunk: bytes) -> None:
            await frame.take(chunk)
            if all(each.status is not None for each in frames):
                raise _BothEnded

        return receive

    argv = [*_RUN_INPUT, str(len(payload))]
    with contextlib.suppress(_BothEnded):
        status = await runner.execute(argv, source(), *map(receiver, frames))
    if frames[0].status is not None and frames[0].opened:
        return frames[0].status
    if frames[0].opened:
        raise UnreachableError(node, f"a command was cut off before it finished (status {status})")
    said = "".join(frame.before.text().partition(f"\x1e{mark}>")[0] for frame in frames)
    if status in _STARTUP_FAULTS:
        said += f"\n{_STARTUP_FAULTS[status]}"
    elif status == 0 or not said.strip():
        said += f"\n{_STARTUP_FILE} may have ended it."
    raise CommandError(node, "starting a shell", "bash", status, said.lstrip("\n"))


async def run_script(
    runner: CommandRunner,
    node: str,
    purpose: str,
    script: str,
    stdin: AsyncIterable[bytes] | None = None,
) -> bytes:
    """Run one of our own scripts and return its output, or raise `CommandError`."""
    stdout, stderr = Buffer(), Buffer(ERROR_TAIL)
    status = await stream_script(runner, node, script, stdout, stderr, stdin)
    if status != 0:
        raise CommandError(node, purpose, "(built-in script)", status, stderr.text())
    return bytes(stdout.data)
