"""Saying why Ray no longer runs on a node, from the sections that scripts/death.sh prints.

Only the dead program's own files are used, so that two looks give the same words.
"""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.node.ray_logs import last_telling_line, telling_lines, timestamp

_NAMES = {"raylet": "the raylet", "gcs_server": "the GCS"}
_LOST_GCS = "lost the GCS and exited"
_TERMINATED = "exited on SIGTERM"
# What Ray logs on its way out, and what that means. The first that is found counts.
_ENDINGS = (
    ("AUTOSCALER_DRAIN", "exited after a drain"),
    ("Failed to connect to GCS", _LOST_GCS),
    ("GCS is not backed by a DB and restarted", "exited when the GCS restarted"),
    ("marked as dead", "was marked dead by the GCS and exited"),
    ("mistakenly been marked", "was marked dead by the GCS and exited"),
    ("received SIGTERM", _TERMINATED),
    ("UNEXPECTED_TERMINATION", "exited on an error"),
    ("Check failed", "crashed"),
    ("*** SIG", "crashed"),
    ("graceful shutdown", "exited"),
)


def describe_death(
    facts: Mapping[str, str],
    *,
    raylet_dead: bool,
    gcs_dead: bool,
    in_container: bool,
    unfinished: bool = False,
) -> str:
    """One line such as `the raylet exited on SIGTERM at <time>: <its last telling log line>`.

    If the start is `unfinished`, a bare signal is passed over, since it was most likely ours.
    """
    if _rebooted(facts):
        what = "the container restarted" if in_container else "the host rebooted"
        return f"{what} at {timestamp(int(facts['booted']))}"
    # On a head, a raylet that outlived its GCS is not the cause.
    gcs_first = gcs_dead and (not raylet_dead or _ending(facts, "raylet") in (_LOST_GCS, None))
    program = "gcs_server" if gcs_first and "gcs_server.times" in facts else "raylet"
    times = facts.get(f"{program}.times", "").split()
    if not times:
        return "Ray ended, and left no logs"
    name, when = _NAMES[program], timestamp(max(map(int, times)))
    ending = _ending(facts, program)
    if unfinished and ending in (None, _TERMINATED) and "oom_kills" not in facts:
        return ""
    if program == "gcs_server" and raylet_dead and ending is _ending(facts, "raylet") is None:
        name = "Ray"
    if ending:
        what = f"{name} {ending} at {when}"
    elif f"{program}.oom" in facts:
        what = f"{name} was killed by the kernel, out of memory, soon after {when}"
    elif "oom_kills" in facts:
        # The kernel has killed something since the start, and its log is closed to us.
        what = f"{name} was killed soon after {when}, perhaps for lack of memory"
    else:
        what = f"{name} was killed soon after {when}"
    line = last_telling_line(_log(facts, program))
    return f"{what}: {line}" if line else what


def _rebooted(facts: Mapping[str, str]) -> bool:
    if "same_boot" in facts:
        return not facts["same_boot"]
    started = facts["started_at"].strip()
    return bool(started and facts.get("booted")) and int(facts["booted"]) > int(started)


def _log(facts: Mapping[str, str], program: str) -> str:
    return f"{facts.get(f'{program}.out', '')}\n{facts.get(f'{program}.err', '')}"


def _ending(facts: Mapping[str, str], program: str) -> str | None:
    """How the program said that it ended; None if it said nothing, as when it is killed."""
    last = "\n".join(telling_lines(_log(facts, program))[-8:])
    return next((ending for sign, ending in _ENDINGS if sign in last), None)
