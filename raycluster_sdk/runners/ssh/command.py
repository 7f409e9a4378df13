"""An argument list as one line that sh, zsh, fish and tcsh all read alike."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

# Linux's limit for one argument, which is how sshd hands the line to the login shell.
# The rest is for the mark that goes before the line.
LONGEST_LINE = 128 * 1024 - 64
# Within single quotes fish still reads backslashes, and tcsh still reads `!`.
_UNQUOTABLE = re.compile(r"['\\!]")
_DECODE = 'eval "exec $(printf %b "$0")"'


def command_line(argv: Sequence[str]) -> str:
    """The line for sshd to hand to the login shell, which the program then replaces."""
    if any("\0" in word for word in argv):
        raise ValueError("embedded null byte")
    if not all(word.isascii() and word.isprintable() for word in argv):
        # No way to write a newline or a raw byte suits every shell, so sh decodes them.
        raw = shlex.join(argv).encode(errors="surrogateescape")
        escaped = re.sub(rb"[^ -~]|\\", lambda byte: b"\\0%03o" % ord(byte[0]), raw)
        argv = ["/bin/sh", "-c", _DECODE, escaped.decode()]
    return " ".join(["exec", *("'" + _UNQUOTABLE.sub(r"'\\\g<0>'", word) + "'" for word in argv)])
