"""A handover's record opens in every later release. Never regenerate the sample."""

import json
from pathlib import Path

import attrs
import pytest

from raycluster_sdk import FormatError
from raycluster_sdk.model.names import digest
from raycluster_sdk.model.record import decode, encode

SAMPLE = Path(__file__).with_name("handover_1.json").read_bytes()


def test_it_opens():
    roster = decode(SAMPLE, "h").roster
    assert (roster.turn, roster.handover.phase) == (1, "moving")


def test_a_cluster_that_never_had_one_stores_nothing_of_it():
    record = decode(SAMPLE, "h")
    plain = attrs.evolve(record, roster=attrs.evolve(record.roster, turn=0, handover=None))
    assert not {"turn", "handover"} & json.loads(encode(plain))["record"]["roster"].keys()


def test_a_later_format_is_refused():
    stored = json.loads(SAMPLE)
    stored["record"]["roster"]["handover"]["format_version"] = 2
    stored["checksum"] = digest(stored["record"])
    with pytest.raises(FormatError, match="Upgrade"):
        decode(json.dumps(stored).encode(), "h")
