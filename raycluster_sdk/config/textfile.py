"""From a config file's bytes to its text."""

from __future__ import annotations

import codecs
from pathlib import Path

from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.limits import MAX_BYTES

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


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
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Where some of it is UTF-8, reading all of it another way would garble that part.
    if encoding is None and data.decode("utf-8", "ignore").isascii() and b"\0" not in data:
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            message = "the file is not UTF-8, and was read as Windows-1252; save it as UTF-8"
            notices.append(Finding((), message, line=line))
            return text
    message = f"the file is not valid {(encoding or 'utf-8').upper()} text; save it as UTF-8"
    raise Invalid([Finding((), message, line=line)])
