"""Breaking the lock that a dead client left in a shared home."""

import asyncio
import os
import shutil

import pytest

from raycluster_sdk import ClusterBusyError
from raycluster_sdk.concurrency import cancel
from raycluster_sdk.model.names import digest
from raycluster_sdk.node.lock import hold_lock
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import counted, eventually

# The first removal of the lock itself waits for the test.
SLOW_RM = """#!/bin/bash
if [[ -L ${@: -1} ]] && mkdir ~/removing 2>/dev/null; then
  while [[ -d ~/removing && ! -e ~/go ]]; do sleep 0.01; done
fi
exec %s "$@"
"""


def leave_stale(link):
    link.symlink_to("host.1.1 someone")
    os.utime(link, (0, 0), follow_symlinks=False)


@pytest.fixture
def spec():
    return Layout(counted(0)).spec("head")


@pytest.fixture
def lock(home, spec):
    link = home / f".local/state/raycluster_sdk/.lock-{digest([spec.cluster, spec.name], 12)}"
    link.parent.mkdir(parents=True)
    leave_stale(link)
    return link


@pytest.fixture
async def take(spec):
    """Starts a client, and gives its task and the holders so far."""
    tasks, holders = [], []

    def start(name):
        shell = NodeShell(spec, ProcessRunner())
        hold = hold_lock(shell, name, lambda: holders.append(name), in_home=True)
        tasks.append(asyncio.create_task(hold))
        return tasks[-1], holders

    yield start
    await cancel(*tasks)


async def test_of_two_clients_that_find_it_stale_only_one_gets_it(home, lock, take, monkeypatch):
    (home / "rm").write_text(SLOW_RM % shutil.which("rm"))
    (home / "rm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    take("first")
    await eventually((home / "removing").exists, 5)
    second, holders = take("second")
    await eventually(lambda: holders or second.done(), 5)
    (home / "go").touch()
    await eventually(lambda: "first" in holders, 5)
    assert holders == ["first"]
    with pytest.raises(ClusterBusyError, match="first"):
        await second


async def test_a_client_that_died_while_breaking_it_keeps_nobody_out(lock, take):
    leave_stale(lock.with_suffix(".breaking"))
    task, holders = take("next")
    await eventually(lambda: holders, 5)
    await cancel(task)
    assert not lock.parent.exists()
