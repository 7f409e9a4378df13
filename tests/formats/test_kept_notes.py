"""A host's notes of kept things open in every later release. Never regenerate the sample."""

from pathlib import Path

import pytest

from raycluster_sdk import FormatError
from raycluster_sdk.model.kept import decode_notes, encode_notes

LINES = Path(__file__).with_name("kept_notes_1.jsonl").read_bytes().splitlines()


def test_the_sample_opens_though_a_line_is_repeated_or_cut():
    notes = decode_notes([*LINES, LINES[0], LINES[1][:40]], "gpu1")
    ((volume,), (host,)) = notes.volumes, notes.hosts
    assert (volume.name, volume.engine) == ("raycluster-demo-gpu1-7097b687", "docker")
    assert (host.name, host.login.user, host.login.address) == ("ops@gpu2", "ops", "gpu2")
    assert decode_notes([encode_notes(notes).encode()], "gpu1") == notes


def test_a_later_format_is_refused():
    with pytest.raises(FormatError, match="Upgrade"):
        decode_notes([LINES[0].replace(b'"format_version":1', b'"format_version":2')], "gpu1")
