"""The jobs and notes of every release stay ours. Version 2 adds the job's cluster to a note."""

import shutil
from pathlib import Path

import pytest

from raycluster_sdk import ClusterConfig
from raycluster_sdk.providers.slurm.provider import Slurm
from raycluster_sdk.runners.process import ProcessRunner

CONFIG = {
    "cluster_name": "demo",
    "provider": {"type": "slurm", "sbatch": {"time": "30:00", "mem": "2G"}},
    "worker_groups": {"worker": {"sbatch": {"cpus-per-task": 2}}},
}
SQUEUE = """#!/bin/sh
case "$*" in *{where}*)
    echo '3|RUNNING|None|localhost|29:00|30:00|N/A|N/A|mem=2G|other|NA|NA|ray:demo:head|'
    echo '4|TIMEOUT|TimeLimit|localhost|0:00|30:00|N/A|N/A|mem=2G|other|NA|NA|ray:demo:worker-0|'
esac
"""


@pytest.mark.parametrize(
    ("version", "where", "suffix"), [("1", "--sibling", ""), ("2", "--clusters=other", " on other")]
)
async def test_noted_jobs_are_found_and_not_outdated(tmp_path, monkeypatch, version, where, suffix):
    notes = tmp_path / ".local/state/raycluster_sdk/.slurm/demo"
    shutil.copytree(Path(__file__).parent / "slurm_notes" / version, notes)
    (tmp_path / "squeue").write_text(SQUEUE.format(where=where))
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    runner = ProcessRunner()
    found = await Slurm(lambda *_: runner).machines(ClusterConfig.from_dict(CONFIG))
    await runner.close()
    assert {name: (x.id, x.outdated, x.lost, x.shows_intent) for name, x in found.items()} == {
        "head": (f"job 3{suffix}", "", "", True),
        "worker-0": (f"job 4{suffix}", "", "it reached its time limit, TIMEOUT", True),
    }
