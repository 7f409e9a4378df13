"""The scheduler examples, on real Ray. Each takes its own cluster down."""

import json
import pathlib
import runpy

import pytest

from raycluster_sdk import Cluster

pytestmark = pytest.mark.ray

EXAMPLES = pathlib.Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
async def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    configs = []

    async def run(name):
        module = runpy.run_path(str(EXAMPLES / name))
        configs.append(module["CONFIG"])
        await module["main"]()
        return capsys.readouterr().out.splitlines()

    yield run
    async with Cluster(configs[0]) as cluster:
        assert not (await cluster.down()).plan


@pytest.mark.slow
async def test_tune_grows_the_cluster_and_then_shrinks_it(example):
    *moves, best = await example("tune_autoscale.py")
    counts = [0, *(int(line.split()[-1]) for line in moves)]
    peak = counts.index(2)
    assert counts[:peak] == sorted(counts[:peak])
    assert counts[peak:] == sorted(counts[peak:], reverse=True)
    assert (counts[-1], best) == (0, "best: {'x': 3}")


@pytest.mark.slow
async def test_successive_halving_brings_home_the_best_checkpoint(example, tmp_path):
    lines = await example("successive_halving.py")
    rungs = [line.partition(":")[0] for line in lines[:-1]]
    assert rungs == ["4 trials, 4 steps, 2 workers", "2 trials, 8 steps, 1 workers"]
    best = json.loads((tmp_path / "best.json").read_text())
    assert (best["rate"], best["steps"]) == (0.2, 8)
    assert best["weight"] == pytest.approx(3 - 3 * 0.6**8)
