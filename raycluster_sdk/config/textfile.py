"""From a config file's bytes to its text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.limits import MAX_BYTES

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_UNMARKED = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_32", "utf_16", *_UNMARKED, "ascii", "utf_8", "cp1252"]


def read_text(path: Path, notices: list[Finding]) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read the file: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:
        raise Invalid(f"cannot read the file: {error}") from None
    if len(data) > MAX_BYTES:
        raise Invalid(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = _decode(data, notices).lstrip("\ufeff")
    # DOS editors end a file with Ctrl-Z, and two conversions in a row double the CR.
    return text.rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, notices: list[Finding]) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Almost any bytes are valid as UTF-16 with no byte-order mark.
    likely = (each for each in readings if each.encoding not in _UNMARKED or _has_keyword(each))
    # best() ranks readings as prose, by which some valid UTF-8 loses to Windows-1252.
    reading = min(likely, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if reading is not None and reading.encoding != "cp1252":
        return str(reading)
    line = data.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
    # Where some of it is UTF-8, reading all of it another way would garble that part.
    if reading is None or not data.decode("utf-8", "ignore").isascii():
        message = "the file is not valid UTF-8 or UTF-16 text; save it as UTF-8"
        raise Invalid([Finding((), message, line=line)])
    message = "the file is not UTF-8, and was read as Windows-1252; save it as UTF-8"
    notices.append(Finding((), message, line=line))
    return str(reading)


def _has_keyword(reading: CharsetMatch) -> bool:
    """Every config, and every Kubernetes manifest, has one of these keys."""
    return "provider" in str(reading) or "apiVersion" in str(reading)
