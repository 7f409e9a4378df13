"""Whether Slurm could ever run a job with some options, where `sbatch --test-only` cannot tell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from raycluster_sdk.providers.slurm.queue import Options, megabytes, seconds

# sinfo marks a node that does not answer with a star. One that is powered down is woken for a job.
_IN_SERVICE = re.compile(r"(idle|mixed|allocated|completing|planned)[~#+-]?")


def why_too_long(options: Options, said: str) -> str:
    """Most sites take a job over its partition's limit, and keep it queued. See try_out.sh."""
    limit = re.search(r"(?m)^limit (\S+) of (.+)$", said)
    if not limit or any(name in options for name in ("qos", "reservation", "time-min")):
        return ""
    wanted, most = _asked_seconds(options.get("time", "")), seconds(limit[1])
    if wanted is None or most is None or wanted <= most:
        return ""
    return (
        f"its time, {options['time']}, is above the {limit[1]} that partition {limit[2]} allows."
        " Lower `time` in sbatch, or name a `qos` that lifts the limit"
    )


def why_waiting(options: Options, candidates: str) -> str:
    """Whether a job that Slurm finds no node for only waits for some. See candidates.sh.

    If a node in service seems to fit, then Slurm minds something that is not looked at here.
    """
    excluded = re.findall(r"(?m)^excluded\|(.+)$", candidates)
    rows = re.findall(r"(?m)^node\|(.+)\|(.+)\|(\d+)\+?\|(\d+)\+?\|(.*)\|(.*)$", candidates)
    states = {
        state
        for name, state, cpus, memory, gres, features in rows
        if name not in excluded
        and _is_big_enough(options, int(cpus), int(memory), _gres(gres))
        and _has_features(options.get("constraint", ""), features.split(","))
    }
    if not states or any(map(_IN_SERVICE.fullmatch, states)):
        return ""
    return f"the nodes that fit it are out of service ({', '.join(sorted(states))})"


def _is_big_enough(options: Options, cpus: int, memory: int, gres: Mapping[str, float]) -> bool:
    def number(name: str) -> int:
        return int(text) if (text := options.get(name, "")).isdecimal() else 0

    tasks = max(number("ntasks"), number("ntasks-per-node"), 1)
    wanted = _gres(options.get("gres", ""))
    for name, times in (("gpus", 1), ("gpus-per-node", 1), ("gpus-per-task", tasks)):
        if name in options:
            wanted |= {kind: n * times for kind, n in _gres(f"gpu:{options[name]}").items()}
    gpus = wanted.get("gpu", 0)
    wanted_cpus = max(
        tasks * (number("cpus-per-task") or 1), number("mincpus"), gpus * number("cpus-per-gpu")
    )
    shares = {"mem": 1, "mem-per-cpu": wanted_cpus, "mem-per-gpu": gpus}
    return (
        wanted_cpus <= cpus
        and all(megabytes(options.get(name, "")) * n <= memory for name, n in shares.items())
        and all(count <= gres.get(kind, 0) for kind, count in wanted.items())
    )


def _gres(text: str) -> dict[str, float]:
    """`gpu:a100:2(S:0)` counts as 2 of `gpu`, and as 2 of `gpu:a100`."""
    found: dict[str, float] = {}
    for kind, count in _counted(re.sub(r"\(.*?\)|gres[:/]|:no_consume", "", text)):
        for name in {kind, kind.partition(":")[0]}:
            found[name] = found.get(name, 0) + count
    return found


def _counted(text: str) -> Iterator[tuple[str, float]]:
    for item in text.split(","):
        if match := re.fullmatch(r"(.+):(\d+)([KMGT]?)", item, re.IGNORECASE):
            yield match[1], int(match[2]) * 1024 ** " KMGT".index(match[3].upper() or " ")
        elif item not in ("", "none"):
            yield item, 1


def _has_features(constraint: str, features: list[str]) -> bool:
    """Slurm reads `&` and `|` from left to right, and brackets first."""
    met, joint, outer = True, "&", []
    for word in re.findall(r"[][()&|,]|[^][()&|,]+", re.sub(r"\*\d+|\s", "", constraint)):
        if word in ("&", ",", "|"):
            joint = word
        elif word in ("(", "["):
            outer.append((met, joint))
            met, joint = True, "&"
        else:
            this = word in features
            if word in (")", "]") and outer:
                this, (met, joint) = met, outer.pop()
            met = (met or this) if joint == "|" else (met and this)
    return met


def _asked_seconds(text: str) -> int | None:
    """To `sbatch`, a lone number is minutes, and what follows the days starts with hours."""
    if match := re.fullmatch(r"(\d+-\d+)(:\d+)?", text):
        return seconds(f"{match[1]}{match[2] or ':0'}:0")
    return seconds(f"{text}:0" if text.isdecimal() else text)
