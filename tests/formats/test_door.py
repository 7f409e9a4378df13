"""What a front door keeps of its backends."""

from pathlib import Path

import pytest

from raycluster_sdk import FormatError
from raycluster_sdk.model.door import Backend
from raycluster_sdk.node import haproxy

SAMPLE = Path(__file__).with_name("door_1.json").read_text().strip()


def test_format_1_opens_whole():
    address, slots = haproxy.decode(SAMPLE, "h")
    assert address == ("0.0.0.0", 8000)
    assert slots == [None, Backend("b", ("127.0.0.1", 21044), 100), None, None]
    assert haproxy.encode(address, slots) == SAMPLE


def test_a_later_format_is_refused_and_a_damaged_one_is_none():
    with pytest.raises(FormatError, match="format 2"):
        haproxy.decode(SAMPLE.replace(": 1,", ": 2,", 1), "h")
    assert haproxy.decode(SAMPLE[:40], "h") is None
