"""The figures and their targets, as Markdown."""

import os
import platform
import re
import subprocess
import time
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks import busy
from tests.benchmarks.scale import DESCRIPTORS, FAKE_SIZES, HOSTS

# The row, its title, the column that ours is divided by, and the highest ratio that will do.
_SPEEDS = (
    ("cold", "Cold start, until Ray lists every node", "floor", 1.05),
    ("cold returns", "Cold start, until the call returns", "floor", 1.05),
    ("unchanged", "`up`, nothing changed, new connections", "floor", 3),
    ("no-restart", "The same with `ray up --no-restart`", "floor", None),
    ("swap", "Swap one worker's address, until Ray lists every node", "floor", 1.3),
    ("swap returns", "Swap one worker's address, until the call returns", "floor", None),
    ("down", "`down`", "floor", 1),
    ("command", "A command on the head, connected", "launcher", 1 / 20),
    ("first copy", "10,000 small files to 3 hosts, first copy", "floor", 1.25),
    ("edit", "One of them edited, connected", "floor", 1),
    ("edit anew", "One of them edited, new `Cluster` and connections", "floor", 1),
    ("upload", "One 1 GiB file, up", "floor", 1.5),
    ("download", "One 1 GiB file, down", "floor", 1.5),
    ("fan-out", "256 MiB to 8 hosts at 100 Mbit/s; rsync to one", "floor", 1.3),
    ("fast text", "256 MiB of text on a fast link; our random data", "floor", 1.1),
    ("import", "`import raycluster_sdk`", "launcher", 1 / 3),
    ("import Cluster", "`from raycluster_sdk import Cluster`", "launcher", 1 / 3),
)
# The row, its title, the most that will do, and the format.
_COUNTS = (
    ("random bytes", "Bytes sent to put one file on 5 hosts", 1.2, "{:.2f} x"),
    ("text bytes", "The same for text", 0.3, "{:.2f} x"),
    ("trips run", "Round trips: `run`", 2, "{:.1f}"),
    ("trips status", "Round trips: `status`", 3, "{:.1f}"),
    ("trips up", "Round trips: `up`, nothing changed", 4, "{:.1f}"),
    ("trips edit", "Round trips: one edited file of 10,000", 8, "{:.1f}"),
    ("trips edit bytes", "Bytes sent for it, to 2 hosts; rsync to one", None, "{:,.0f}"),
)
_COLUMNS = ("ours", "launcher", "floor")
_FAKE_WORK = ("plan, empty", "apply", "plan, running")
_LONGEST_HOLD_S = 0.05
# "About a second", and "linearly": the cost of a node may grow so much with ten times the nodes.
_PLAN_S = 1.5
_GROWTH = 1.5


def report(figures):
    tables = (
        _table(
            ("Work", "Ours", "Ray's launcher", "Floor", "Ratio", "Target", ""), _speeds(figures)
        ),
        _table(("Work", "Ours", "Ray's launcher", "rsync", "At most", ""), _counts(figures)),
        _table(("Work", "Time", "Peak memory", "Longest hold of the loop"), _costs(figures)),
        _table(("Limit", "Ours", "At most", ""), _limits(figures)),
    )
    return "\n\n".join(filter(None, (*tables, _setting(figures))))


def _speeds(figures):
    for row, title, base, most in _SPEEDS:
        found = {column: figures.median(row, column) for column in _COLUMNS}
        if not any(found.values()):
            continue
        judged = ["", "", ""]
        if found["ours"] and found[base]:
            ratio = found["ours"] / found[base]
            judged[0] = f"{ratio:.3g} x {base}"
            if most:
                judged[1:] = f"{most:.3g} x", _verdict(ratio, most)
        yield title, *map(_seconds, found.values()), *judged
    left = [figures.worst("left", column) for column in _COLUMNS]
    if None not in left:
        yield "Processes left after `down`", *left, "", 0, _verdict(left[0], 0)


def _counts(figures):
    for row, title, most, form in _COUNTS:
        found = [figures.median(row, column) for column in _COLUMNS]
        if found[0] is not None:
            # Round trips are whole, and the rest is noise.
            ours = round(found[0]) if row.startswith("trips") else found[0]
            shown = ["" if value is None else form.format(value) for value in (*found, most)]
            yield title, *shown, _verdict(ours, most) if most else ""


def _further_limits(figures):
    if median := figures.median("door alone", "median"):
        title = f"What the front door adds to Serve's median of {_seconds(median)}"
        yield title, figures.median("door", "added"), 0.001, lambda x: f"{x * 1000:.2f} ms"
        title = f"What it takes from {figures.median('door alone', 'rate'):.0f} requests a second"
        yield title, figures.median("door", "lost"), 5, "{:.1f}%".format
    if before := figures.median("touch", "before"):
        touched = _seconds(figures.median("touch", "touched"))
        title = f"`plan`, 100,000 files ({_seconds(before)}; touched, {touched}), after an `up`"
        yield title, figures.median("touch", "ours"), 1.25 * before, _seconds
    for what in ("groups", "variables"):
        if few := figures.median((what, 100), "ours"):
            many = figures.median((what, 1_000), "ours")
            title = f"CPU to plan 1,000 {what} ({_seconds(many)}), against 100"
            yield title, many / few, 10 * _GROWTH, "{:.1f} x".format
    for row, column, title, most, show in (
        ("saved plan", "ours", "A saved plan that swaps a 1 MB command", 2.2, "{:.2f} MB".format),
        ("log", "growth", "Growth of the caller, following 200 MB of log", 60, _megabytes),
        ("log", "head", "The same for any process of the head", 60, _megabytes),
        ("supervisor", "memory", "Memory of a node's supervisor", 30, _megabytes),
        ("supervisor", "cpu", "Its share of a core, on an idle cluster", 1, "{:.2f}%".format),
        ("waits", "growth", "Descriptors for 100 `wait`s, beyond those for one", 4, "{:,}".format),
    ):
        yield title, figures.worst(row, column), most, show
    for row, held in busy.ROWS.items():
        title = f"restarts one worker, with {held:,} results held"
        most = 1 if row == "busy" else None
        yield f"A plan that {title}", figures.median(row, "plan"), most, _seconds
        yield f"The `up` that {title}", figures.median(row, "up"), None, _seconds


def _watched_rows():
    for size in FAKE_SIZES:
        for work in _FAKE_WORK:
            yield (work, size), f"{size:,} fake nodes: {work}"
    yield "hosts anew", f"{HOSTS} SSH hosts: plan, new process"
    yield "hosts connected", f"{HOSTS} SSH hosts: plan, connected"
    yield "small files", "10,000 small files: hash and copy"
    yield "upload", "1 GiB up"
    yield "download", "1 GiB down"


def _costs(figures):
    for row, title in _watched_rows():
        seconds, memory, hold = (figures.median(row, each) for each in ("ours", "memory", "hold"))
        if hold is not None:
            hold = figures.worst(row, "hold")
            held = f"{_seconds(hold)}, {_verdict(hold, _LONGEST_HOLD_S)}"
            yield title, _seconds(seconds), _megabytes(memory), held


def _limits(figures):
    small, middle, large = FAKE_SIZES
    limits = [
        (f"Memory for a 1 GiB {way}", figures.worst(way, "memory"), 150, _megabytes)
        for way in ("upload", "download")
    ]
    for work in _FAKE_WORK:
        seconds = [figures.median((work, size), "ours") for size in FAKE_SIZES]
        memory = [figures.median((work, size), "memory") for size in FAKE_SIZES]
        if None in seconds:
            continue
        if work != "apply":
            limits.append((f"Time for {large:,} nodes: {work}", seconds[2], _PLAN_S, _seconds))
            limits.append((f"Memory for {large:,} nodes: {work}", memory[2], 300, _megabytes))
        for what, (first, second, third) in (("Time", seconds), ("Memory", memory)):
            growth = (
                (third - first) / (large - small) / (max(second - first, 1e-6) / (middle - small))
            )
            title = f"{what} for each node, {large:,} against {middle:,}: {work}"
            limits.append((title, growth, _GROWTH, "{:.2f} x".format))
    held = figures.worst("hosts anew", "descriptors")
    limits.append((f"Descriptors for {HOSTS} hosts", held, DESCRIPTORS, "{:,}".format))
    for title, value, most, show in (*limits, *_further_limits(figures)):
        if value is not None:
            yield title, show(value), show(most), _verdict(value, most)


def _setting(figures):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = (f"{name} {version(name)}" for name in ("raycluster-sdk", "ray", "asyncssh"))
    rsync = " ".join(_first_words("rsync", "--version")[:3:2])
    return (
        f"Medians of {figures.runs} run(s). A hold is the worst of all runs, against a target of"
        f" {_seconds(_LONGEST_HOLD_S)}, without waits for a free core. The floor for files"
        " is rsync.\n"
        f"Machine: {len(os.sched_getaffinity(0))} cores ({cpu[1] if cpu else platform.machine()}),"
        f" {memory:.0f} GiB, Linux {platform.release()}; load {figures.load:.1f} at the start;"
        f" {time.monotonic() - figures.began:.0f} s in all.\n"
        f"Versions: Python {platform.python_version()}, {', '.join(packages)},"
        f" {_first_words('ssh', '-V')[0]}, {rsync}."
    )


def _first_words(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    return (done.stdout or done.stderr).split()


def _table(heads, rows):
    rows = list(rows)
    lines = (heads, ["---"] * len(heads), *rows) if rows else ()
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _verdict(value, most):
    return "met" if value <= most else "**missed**"


def _seconds(value):
    if value is None:
        return ""
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.2f} s"


def _megabytes(value):
    return "" if value is None else f"{value:.0f} MB"
