"""From a config file's bytes to its text."""

from __future__ import annotations

from pathlib import Path

from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.limits import MAX_BYTES

_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# By where the first zero byte is, which is YAML's own rule for UTF-16 with no byte-order mark.
_WIDE = {0: ["utf_32", "utf_16_be"], 1: ["utf_16_le"]}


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
    text = decode(data, notices).lstrip("\ufeff")
    # DOS editors end a file with Ctrl-Z, and two conversions in a row double the CR.
    return text.rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes, notices: list[Finding]) -> str:
    from charset_normalizer import from_bytes

    # With nothing to sample, it takes the first encoding that fits. Otherwise it would rank the
    # readings as prose, by which some valid UTF-8 loses to Windows-1252.
    encodings = _WIDE.get(data.find(0), _ENCODINGS)
    reading = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if reading is None:
        raise Invalid("the file is not valid UTF-8 or UTF-16 text; save it as UTF-8")
    if reading.encoding == "cp1252":
        message = "the file is not UTF-8, and was read as Windows-1252; save it as UTF-8"
        notices.append(Finding((), message))
    return str(reading)
