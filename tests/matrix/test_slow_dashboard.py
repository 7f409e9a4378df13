"""A dashboard that takes longer to start than an older Ray waits for it."""

import pytest

from raycluster_sdk import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.slow]

LATE = """
import sys, time

if any(word.endswith("dashboard/dashboard.py") for word in sys.orig_argv):
    time.sleep(22)
"""


async def test_a_late_dashboard_is_waited_for(rack):
    rack[0].path("~/sitecustomize.py").write_text(LATE)
    async with Cluster(rack.config(0, (), activate="export PYTHONPATH=$HOME")) as cluster:
        await cluster.up()
        assert (await (await cluster.submit("true")).wait(120)).ok
        assert not await cluster.plan()
        await cluster.down()
