"""Finding the lines of Ray's logs that say what went wrong."""

from __future__ import annotations

import datetime
import re
import textwrap

# What comes before the message: `[date level pid thread] (raylet) file.cc:12: ` from C++, and
# `date<TAB>LEVEL file.py:12 -- ` from Python.
_PREFIX = re.compile(
    r"\[\d{4}-\S+ \S+ (?P<letter>[A-Z]) \d+ \d+\] (\(\w+\) )?\S+:\d+: *"
    r"|\d{4}-\S+ \S+\s+(?P<word>[A-Z]+) \S+:\d+ -- "
)
_SHUTDOWN = re.compile(r"graceful shutdown triggered|received SIGTERM|(?i:shutting down gcs)")
# Errors that reach a log without Ray's prefix: the end of a traceback, or of a C++ program.
_UNPREFIXED = re.compile(r"[\w.]*(Error|Exception): |\*\*\* SIG|\s*what\(\):|E\d{4} ")
# Healthy nodes log these too.
_HARMLESS = re.compile(r"(?i)export metrics|metrics (exporter )?agent|event aggregator")
_BOILERPLATE = re.compile(
    r"An unexpected system state has occurred\..*?(?=Check failed)|\x1b\[\d*m"
)


def telling_lines(log: str, *, shutdowns: bool = True) -> list[str]:
    """The errors and the reasons for a shutdown in a log, without their prefixes and repeats."""
    found = []
    for line in log.splitlines():
        if prefix := _PREFIX.match(line):
            level, line = (prefix["letter"] or prefix["word"])[0], line[prefix.end() :]
            tells = level in "ECF" or (shutdowns and bool(_SHUTDOWN.search(line)))
            # A stack trace is logged as errors, a frame a line.
            tells &= not line.lstrip().startswith(("@", "PC: @"))
        else:
            tells = bool(_UNPREFIXED.match(line))
        if tells and line.strip() and not _HARMLESS.search(line):
            found.append(_BOILERPLATE.sub("", line).strip())
    return list(reversed(dict.fromkeys(reversed(found))))


def last_telling_line(log: str) -> str:
    """The last of `telling_lines`, made short; empty if there is none."""
    return next((shorten(line, 160) for line in reversed(telling_lines(log))), "")


def shorten(line: str, width: int) -> str:
    """Cut between words only, since half of a secret would not be recognised and hidden."""
    return textwrap.shorten(
        line, width, placeholder=" ...", break_on_hyphens=False, break_long_words=False
    )


def timestamp(seconds: float) -> str:
    """A Unix time as messages show it."""
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"
