"""Running the bash that an apply has saved, as a caller's runner would."""

from __future__ import annotations

import contextlib
import os
import re
import select
import subprocess
import time
from typing import Callable, Sequence

from raycluster_sdk.supervisor.rules import Failed

# Reads exactly the script, which so is on no command line. The rest of the input is its lifeline.
_BASH = ("bash", "--norc", "-c", 'LC_ALL=C read -r -N "$0" _rc_script && eval "$_rc_script"')
_KEPT_OUTPUT = 64_000
_WIND_DOWN_S = 5


class Script:
    """One run. `enter` is the command that leads into a container, if that is where it belongs."""

    def __init__(self, text: str, enter: Sequence[str] = (), framed: bool = True) -> None:
        """Unless `framed`, the text itself calls `_rc_close STATUS`."""
        self._mark = os.urandom(8).hex()
        body = f"(\n{text}\n)\n_rc_close $?" if framed else text
        close = f"printf '\\036{self._mark}>%03d' \"$1\""
        script = f"_rc_open() {{ :; }}; _rc_close() {{ {close}; }}\n{body}"
        payload = script.encode(errors="surrogateescape")
        self.output = b""
        self.status: int | None = None
        try:
            # With neither our marker nor our session, a Ray that it starts outlives us.
            self._process = subprocess.Popen(
                [*enter, *_BASH, str(len(payload))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=os.environ["HOME"] if os.path.isdir(os.environ.get("HOME", "")) else "/",
                env={x: value for x, value in os.environ.items() if x != "RAYCLUSTER_SERVICE"},
                start_new_session=True,
            )
        except OSError as error:
            raise Failed(f"{error.filename or 'bash'} cannot be run: {error.strerror}") from None
        self.send(payload)

    def send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def read(self, seconds: float) -> None:
        """Take what output comes within this time. A background process may hold the pipe."""
        assert self._process.stdout is not None
        if self.status is None and select.select([self._process.stdout], [], [], seconds)[0]:
            chunk = os.read(self._process.stdout.fileno(), _KEPT_OUTPUT)
            self.output = self.output[-_KEPT_OUTPUT:] + chunk
            if found := re.search(f"\x1e{self._mark}>(\\d{{3}})".encode(), self.output):
                self.output, self.status = self.output[: found.start()], int(found[1])
            elif not chunk:
                self.status = self._process.wait() or 255

    def wait(self, seconds: float, is_wanted: Callable[[], bool]) -> int | None:
        """Its status; None if it was cut short."""
        give_up = time.monotonic() + seconds
        try:
            while self.status is None and time.monotonic() < give_up and is_wanted():
                self.read(0.2)
            return self.status
        finally:
            self.close()

    def close(self) -> None:
        """A user's command has a watchdog, which ends it when the input closes."""
        process = self._process
        for pipe in filter(None, (process.stdin, process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        try:
            process.wait(_WIND_DOWN_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, 9)
