"""Notebooks, in a real kernel."""

import asyncio
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from raycluster_sdk import Cluster, ClusterConfig
from tests.display.samples import Page, untimed

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "notebook.ipynb"

FAKE = """
import asyncio, threading
from raycluster_sdk import Cluster, ClusterConfig, FakeProvider

fake = FakeProvider()
fake.on_command("pip *", stdout="Collecting <torch>\\n", seconds=0.6)

async def up(name):
    keys = {"cluster_name": name, "provider": {"type": "fake"}, "setup_commands": ["pip install"]}
    async with Cluster(ClusterConfig.from_dict(keys), provider=fake, progress=True) as cluster:
        await cluster.up()

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
"""


class Client(NotebookClient):
    """Also keeps the states that an output passed through."""

    def __init__(self, notebook, folder):
        super().__init__(notebook, timeout=300, resources={"metadata": {"path": str(folder)}})
        self.updates = []

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            self.updates.append(Page(message["content"]["data"]["text/html"]))
        return super().process_message(message, cell, index)


def plain(cell):
    return [untimed(each.get("text") or each.data["text/plain"]) for each in cell.outputs]


async def test_progress_is_one_live_output_in_the_cell_that_waits(tmp_path):
    sources = [
        FAKE,
        "await asyncio.gather(up('one'), up('two'));",
        "asyncio.run_coroutine_threadsafe(up('three'), loop).result()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = Client(notebook, tmp_path)
    await client.async_execute()
    assert [sorted(plain(cell)) for cell in notebook.cells] == [
        [],
        ["one: finished in T, 1 of 1 node done", "two: finished in T, 1 of 1 node done"],
        ["three: finished in T, 1 of 1 node done"],
    ]
    assert ["setup", "Collecting <torch>"] in [page.rows[0][-2:] for page in client.updates]


async def test_an_interrupted_cell_shows_only_its_own_lines(tmp_path):
    prepare = """
import os, signal
from raycluster_sdk import blocking

def interrupt_soon():
    threading.Timer(0.4, os.kill, (os.getpid(), signal.SIGINT)).start()
    # The kernel does not wake its own loop for the signal.
    asyncio.get_running_loop().call_later(0.6, int)

def started(kind):
    fake = FakeProvider()
    fake.on_command("slow", seconds=600)
    fake.on_job("slow", seconds=600)
    return kind(ClusterConfig.from_dict({"provider": {"type": "fake"}}), provider=fake)

cluster, plain = started(Cluster), started(blocking.Cluster)
await cluster.up(), plain.up()
job, plain_job = await cluster.submit("slow"), plain.submit("slow")
"""
    calls = [
        "await cluster.run('slow')",
        "await job.wait()",
        "async for line in job.follow(): pass",
        "plain.run('slow')",
        "for line in plain_job.follow(): pass",
    ]
    sources = [FAKE + prepare, *(f"interrupt_soon()\n{call}" for call in calls)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = Client(notebook, tmp_path)
    client.allow_errors = True
    await client.async_execute()
    errors = [cell.outputs[-1] for cell in notebook.cells[1:]]
    assert [each.ename for each in errors] == ["CancelledError"] * 3 + ["KeyboardInterrupt"] * 2
    for error in errors:
        shown = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))
        assert "Cell In[" in shown
        assert ".py" not in shown


def test_the_example_is_stored_without_outputs():
    notebook = nbformat.read(EXAMPLE, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.ray
@pytest.mark.slow
async def test_the_example_runs_a_real_cluster(tmp_path):
    notebook = await asyncio.to_thread(nbformat.read, EXAMPLE, as_version=4)
    try:
        await Client(notebook, tmp_path).async_execute()
    finally:
        async with Cluster(ClusterConfig.local("notebook", workers=1)) as cluster:
            left = await cluster.down()
    assert not left.plan

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    first, plan, up, status, connect, primes, link, *rest = map(plain, cells)
    job, logs, change, applied, settled, down, last = rest
    # Importing Ray in a notebook prints its advice to install this.
    assert [text for text in first if "ipywidgets" not in text] == last == []
    assert re.fullmatch(r"http://127[\d.]+:\d+/\w{32}\n", "".join(link))
    assert "2 nodes, " in "".join(connect)
    assert "5,761,455 primes below 100,000,000" in "".join(primes)
    assert plan[0].endswith("2 to create.")
    assert up == [
        "notebook: finished in T, 2 of 2 nodes done",
        "Applied to cluster notebook in T\n  + create   127.0.0.2, 127.0.0.3",
    ]
    assert status[0].startswith("Cluster notebook: ready\n")
    assert re.match(r"Job \S+: SUCCEEDED", job[0])
    assert "nodes: 2\n" in "".join(logs)
    assert "post_start: (none) -> echo joined" in change[0]
    assert change[0].endswith("\n2 to run hooks on.")
    assert applied[1].endswith(". hook     127.0.0.2, 127.0.0.3")
    assert settled == ["No changes to cluster notebook."]
    assert down[0] == "notebook: finished in T, 2 of 2 nodes done"

    timeline, nodes = (Page(cell.outputs[-1].data["text/html"]) for cell in cells[2:4])
    assert [row[0] for row in timeline.rows] == ["127.0.0.2", "127.0.0.3"]
    assert [row[2] for row in nodes.rows] == ["state", "ready", "ready"]
    assert any(given.get("href", "").startswith("http://127.") for _, given in nodes.tags)
