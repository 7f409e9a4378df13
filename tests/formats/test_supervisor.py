"""What a supervisor has stored opens later."""

import json
from pathlib import Path

import pytest

from raycluster_sdk.model.supervisor import ending_of
from raycluster_sdk.supervisor import stored

SAMPLES = Path(__file__).with_name("supervisor_1")


@pytest.mark.parametrize(
    ("name", "kind"), [("report", stored.Memory), ("orders.json", stored.Orders)]
)
def test_it_opens_whole(name, kind):
    text = (SAMPLES / name).read_text()
    assert json.loads(stored.dumps(stored.loads(kind, text))).items() >= json.loads(text).items()


def test_a_report_tells_when_and_why_the_cluster_ended():
    assert ending_of((SAMPLES / "report").read_text()) == (
        "it ended itself at 2026-12-31 08:53:20 UTC, as it had been idle for 30 minutes"
        " (idle_minutes)"
    )


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"format_version": 2, "ended": 1}'])
def test_a_damaged_or_later_report_is_refused(text):
    with pytest.raises(ValueError, match=r"damaged|format 2|Expecting"):
        stored.loads(stored.Memory, text)
    assert ending_of(text) == ""
