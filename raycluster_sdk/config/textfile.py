"""From the bytes of a user's file to its text."""

from __future__ import annotations

import json
from pathlib import Path

from raycluster_sdk.config.findings import Invalid
from raycluster_sdk.config.limits import MAX_BYTES

# What `decode` leaves in the place of a byte of another encoding.
UNDECODED = "\ufffd"
NOT_UTF_8 = "holds a character that is not UTF-8; save the file as UTF-8"


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read the file: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:
        raise Invalid(f"cannot read the file: {error}") from None
    if len(data) > MAX_BYTES:
        raise Invalid(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = decode(data).lstrip("\ufeff")
    # DOS editors end a file with Ctrl-Z, and two conversions in a row double the CR.
    return text.rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes) -> str:
    """A stray byte does no harm in a comment, so each reader refuses `UNDECODED` in its values."""
    return data.decode(json.detect_encoding(data), "replace")
