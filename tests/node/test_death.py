"""The line that says why Ray died, from what a node reports."""

import pytest

from raycluster_sdk.node.death import describe_death
from raycluster_sdk.node.ray_logs import last_telling_line

THEN = "2026-01-01 00:00:20 UTC"
TIMES = "1767225610\n1767225620\n"
BASE = {"started_at": "1767225600\n", "booted": "1767225000", "raylet.times": TIMES}


def logged(level, message):
    return f"[2026-01-01 00:00:20,000 {level} 55 55] (raylet) main.cc:1: {message}\n"


LOST = {"raylet.out": logged("E", "Failed to connect to GCS"), "gcs_server.times": TIMES}


@pytest.mark.parametrize(
    ("facts", "gcs_dead", "expected"),
    [
        ({}, False, f"the raylet was killed soon after {THEN}"),
        (
            {"oom_kills": ""},
            False,
            f"the raylet was killed soon after {THEN}, perhaps for lack of memory",
        ),
        (
            {"oom_kills": "", "raylet.oom": ""},
            False,
            f"the raylet was killed by the kernel, out of memory, soon after {THEN}",
        ),
        (
            {"raylet.err": logged("C", "Check failed: x")},
            False,
            f"the raylet crashed at {THEN}: Check failed: x",
        ),
        (LOST, False, f"the raylet lost the GCS and exited at {THEN}: Failed to connect to GCS"),
        (LOST, True, f"the GCS was killed soon after {THEN}"),
        ({"gcs_server.times": TIMES}, True, f"Ray was killed soon after {THEN}"),
        ({"raylet.times": ""}, False, "Ray ended, and left no logs"),
        ({"booted": "1767225620"}, False, f"the host rebooted at {THEN}"),
        # The clock was set forward.
        (
            {"booted": "1767225620", "same_boot": "yes"},
            False,
            f"the raylet was killed soon after {THEN}",
        ),
    ],
)
def test_the_line(facts, gcs_dead, expected):
    said = describe_death(BASE | facts, raylet_dead=True, gcs_dead=gcs_dead, in_container=False)
    assert said == expected


def test_chatter_and_stack_frames_are_passed_over():
    log = logged("E", "Disk full") + logged("E", "    @ 0x1 main") + logged("W", "Slow")
    assert last_telling_line(log + logged("E", "Failed to export metrics")) == "Disk full"


def test_a_long_line_is_never_cut_within_a_secret():
    line = last_telling_line(logged("E", "word " * 30 + "a-very-long-secret-value"))
    assert line.endswith("word ...")
