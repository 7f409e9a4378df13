"""The commands and jobs that the provider suite runs, for providers that only pretend to."""

from __future__ import annotations

import glob
from typing import Literal

import attrs

from raycluster_sdk.fake.provider import FakeProvider


@attrs.frozen
class Script:
    """A command or a job of the provider suite, and what a real node does with it.

    Attributes:
        kind: Whether it is run as a command or submitted as a job.
        text: The shell text.
        exit_code: Its exit status.
        stdout: What it prints at once. For a job, these are its logs.
        stderr: What it prints at once on standard error.
        seconds: How long it then takes to end.
    """

    kind: Literal["command", "job"]
    text: str
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0


# The suite's own folder on a node, which has a new name in each run.
_FOLDER = '~/"${KIT_FOLDER:?}"'
MOUNTED_TEXT = "mounted\n"
ODD_VALUE = 'it\'s $HOME; "quoted" \\ é'

SETUP = Script("command", f"cp {_FOLDER}/mount/note {_FOLDER}/copied-$$")
READ_SETUP = Script("command", f"cat {_FOLDER}/copied-* | uniq", stdout=MOUNTED_TEXT)
FAILING = Script("command", "echo out; echo err >&2; exit 7", 7, "out\n", "err\n")
READ_ENV = Script("command", 'echo "$KIT_NODE/$KIT_CALL"', stdout=f"{ODD_VALUE}/{ODD_VALUE}\n")
SLOW = Script(
    "command", f"flock {_FOLDER}/slow sh -c 'echo begun; sleep 600'", stdout="begun\n", seconds=600
)
SLOW_HAS_ENDED = Script("command", f"flock -w 20 {_FOLDER}/slow true")
TIDY = Script("command", f"rm -rf {_FOLDER}")
FAILING_JOB = Script("job", "echo kit-$((6 * 7)); exit 3", 3, "kit-42\n")
SLOW_JOB = Script("job", "echo kit-$((6 * 9)); sleep 600", stdout="kit-54\n", seconds=600)

SCRIPTS = (SETUP, READ_SETUP, FAILING, READ_ENV, SLOW, SLOW_HAS_ENDED, TIDY, FAILING_JOB, SLOW_JOB)
"""The commands and jobs that `check_provider` runs, each with its expected outcome."""


def script_fake(fake: FakeProvider) -> None:
    """Script all of `SCRIPTS` on a fake, so that it can pass `check_provider`.

    Args:
        fake: The provider to script.
    """
    for each in SCRIPTS:
        pattern, code, seconds = glob.escape(each.text), each.exit_code, each.seconds
        if each.kind == "job":
            fake.on_job(pattern, exit_code=code, logs=each.stdout, seconds=seconds)
        else:
            fake.on_command(
                pattern, exit_code=code, stdout=each.stdout, stderr=each.stderr, seconds=seconds
            )
