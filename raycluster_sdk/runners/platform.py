"""What differs when the caller runs on Windows."""

from __future__ import annotations

import contextlib
import getpass
import os
import signal
import socket
import subprocess
import sys

from raycluster_sdk.errors import ConfigError


def require_posix(feature: str) -> None:
    """Raise `ConfigError` on Windows. `feature` begins the message: "Downloading files"."""
    if sys.platform == "win32":
        raise ConfigError(
            f"{feature} does not work from Windows itself; run your program in WSL "
            "(Windows Subsystem for Linux)"
        )


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """Kill a running process that was started with `start_new_session`, and what it started."""
    if process.returncode is not None:
        return
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            # Windows has no process groups. The children end when their input does.
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def caller_name() -> str:
    """`user@machine`, to tell others who holds something."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"
