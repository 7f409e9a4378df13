"""The promises of `Provider` and its drivers. Each check leaves the cluster fit for the next."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import attrs

from raycluster_sdk.concurrency import Ticks, cancel
from raycluster_sdk.config.mounts import mounts_of
from raycluster_sdk.errors import (
    CommandError,
    ConflictError,
    JobError,
    RayClusterError,
)
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.facts import OPEN
from raycluster_sdk.model.plan import ActionKind
from raycluster_sdk.model.ray_api import JobInfo, JobRequest, JobStatus, RayApi
from raycluster_sdk.model.record import Item
from raycluster_sdk.model.requests import Command, Sink
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.node.steps import Remove, Reporter, Setup, Stop
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.testing import scripts
from raycluster_sdk.testing.kit_cluster import KitCluster
from raycluster_sdk.testing.locks import check_lock, hold_once, holding
from raycluster_sdk.testing.report import expect, expect_equal, expect_error, until

_FILES = {"plain": b"text\n", "empty": b"", "a folder/it's $odd é": bytes(range(256)) * 500}


async def absence(cluster: KitCluster) -> None:
    """A node that was never made has no record and no Ray, and looking at it changes nothing."""
    found = [node.name for node in await cluster.nodes() if node.state.present or node.state.raylet]
    if found := found or await cluster.listed():
        raise ConflictError(
            f"cluster {cluster.config.cluster_name} exists on {', '.join(found)}, and the suite"
            " would remove it; take it down, or choose another cluster_name"
        )
    plan = await cluster.updater.plan(cluster.config)
    wanted = {spec.name: ActionKind.CREATE for spec in cluster.specs}
    expect_equal("the plan", {action.node: action.kind for action in plan.actions}, wanted)


async def locking(cluster: KitCluster) -> None:
    """A lock has one holder, whom a refusal names. It is one cluster's, and ends with its call."""
    await check_lock(cluster.provider, cluster.specs[0])


async def starting(cluster: KitCluster) -> None:
    """The steps of a creation lead to a head and a worker that has joined it."""
    result = await cluster.updater.up(cluster.config)
    expect_equal("the nodes made", set(result.succeeded), {spec.name for spec in cluster.specs})


async def observing(cluster: KitCluster) -> None:
    """Observing shows all that was applied, so that the next plan is empty."""
    head, worker = await cluster.nodes()
    for node in (head, worker):
        record = node.state.record
        expect(record and not record.pending, f"{node.name} shows no finished record")
        expect(node.state.raylet and node.state.address, f"{node.name} shows no Ray or address")
        mounts = (await cluster.provider.driver(node).observe(with_files=True)).mounts or {}
        wanted = mounts_of(cluster.config, node.spec.settings.group)
        expect_equal(f"the mounts of {node.name}", set(mounts), set(wanted))
    expect(head.state.head and head.state.head.gcs_port, "the head shows no services")
    expect(worker.state.head is None, "the worker shows the services of a head")
    plan = await cluster.updater.plan(cluster.config)
    expect(not plan, f"the plan after an apply is not empty:\n{plan}")


async def discovering(cluster: KitCluster) -> None:
    """`machines` names this cluster's counted nodes, and no listed hosts."""
    wanted = sorted(spec.name for spec in cluster.specs) if cluster.layout.counted else []
    expect_equal("the nodes", sorted(await cluster.provider.machines(cluster.config)), wanted)
    other = attrs.evolve(cluster.config, cluster_name=f"{cluster.config.cluster_name}-other")
    expect_equal("another cluster's nodes", await cluster.listed(other), [])


async def records(cluster: KitCluster) -> None:
    """A saved record is observed exactly as it was, and on that node alone."""
    head, worker = await cluster.nodes()
    record = worker.state.record
    assert record is not None
    changed = attrs.evolve(
        record,
        fields={**record.fields, "kit": (Item(scripts.ODD_VALUE + "\n", "0"),)},
        pending=(Step.POST_START,),
        finished={Step.POST_START: 1},
    )
    try:
        await cluster.provider.driver(worker).save(changed)
        found = [node.state.record for node in await cluster.nodes()]
    finally:
        await cluster.provider.driver(worker).save(record)
    expect_equal("the worker's record", found[1], changed)
    expect_equal("the head's record", found[0], head.state.record)


async def versions(cluster: KitCluster) -> None:
    """Nodes of one Ray report the same running versions, if they can be told."""
    drivers = map(cluster.provider.driver, await cluster.nodes())
    found = {await driver.versions("running") for driver in drivers} - {None}
    expect(len(found) <= 1, f"the nodes report different versions: {found}")


async def steps(cluster: KitCluster) -> None:
    """Setup sees the mounts. A step passes on its output, and fails with `CommandError`."""
    head, worker = await cluster.nodes()
    for node in (head, worker):
        await cluster.expect(node, scripts.READ_SETUP)
    said, script = Buffer(), scripts.FAILING
    call = cluster.provider.driver(worker).perform(Setup(script.text), Reporter(output=said))
    error = await expect_error(script.text, CommandError, call)
    expect_equal("the error", (error.node, error.exit_code), (worker.name, script.exit_code))
    expect_equal("the output", sorted(said.text().split()), ["err", "out"])


async def records_with_steps(cluster: KitCluster) -> None:
    """A step saves the record `before` in any case, and the one `after` only if it succeeds."""
    _, worker = await cluster.nodes()
    record, driver = worker.state.record, cluster.provider.driver(worker)
    assert record is not None
    begun = attrs.evolve(record, pending=(Step.SETUP,))
    try:
        with contextlib.suppress(CommandError):
            await driver.perform(
                Setup(scripts.FAILING.text), Reporter(), before=begun, after=record
            )
        expect_equal("the record after a failure", (await driver.observe()).record, begun)
        await driver.perform(Setup(scripts.READ_SETUP.text), Reporter(), after=record)
        expect_equal("the record after a success", (await driver.observe()).record, record)
    finally:
        await driver.save(record)


async def questions(cluster: KitCluster) -> None:
    """The checks' questions find Ray, the tools, and a way from the worker to the head."""
    head, worker = await cluster.nodes()
    driver = cluster.provider.driver(worker)
    expect((await driver.ray_install()).found, "Ray is not found where it runs")
    expect_equal("the missing tools", (await driver.host_facts()).missing_tools, ())
    gcs = head.head.ip, head.head.gcs_port or 0
    expect_equal("dialling the GCS", dict(await driver.dial([gcs], 10)), {gcs: OPEN})
    if worker.has_host:
        stored = [each.record for each in await driver.stored_records()]
        expect(worker.state.record in stored, "the host does not list the worker's record")


async def cancelling_steps(cluster: KitCluster) -> None:
    """Cancelling a step ends its command."""
    _, worker = await cluster.nodes()

    async def perform(sink: Sink) -> None:
        step = Setup(scripts.SLOW.text)
        await cluster.provider.driver(worker).perform(step, Reporter(output=sink))

    await _cut_short(cluster, worker, perform)


async def commands(cluster: KitCluster) -> None:
    """`run` gives the status and both outputs, with the node's and the call's variables set."""
    for node in await cluster.nodes():
        await cluster.expect(node, scripts.FAILING)
        await cluster.expect(node, scripts.READ_ENV, {"KIT_CALL": scripts.ODD_VALUE})


async def cancelling_commands(cluster: KitCluster) -> None:
    """Cancelling `run` ends the command and its children."""
    head, _ = await cluster.nodes()

    async def run(sink: Sink) -> None:
        await cluster.provider.driver(head).run(Command(text=scripts.SLOW.text, stdout=sink))

    await _cut_short(cluster, head, run)


async def _cut_short(
    cluster: KitCluster, node: Node, call: Callable[[Sink], Coroutine[Any, Any, None]]
) -> None:
    begun = asyncio.Event()

    async def listen(chunk: bytes) -> None:
        begun.set()

    task = asyncio.create_task(call(listen))
    try:
        await until("the first output of a slow command", begun, task)
    finally:
        await cancel(task)
    expect(task.cancelled(), "the call did not end as cancelled")
    ended = await cluster.provider.driver(node).run(Command(text=scripts.SLOW_HAS_ENDED.text)) == 0
    expect(ended, "the command ran on")


async def files(cluster: KitCluster) -> None:
    """Folders and files come back as they were sent, and a missing one is an error."""
    _, worker = await cluster.nodes()
    driver, there = cluster.provider.driver(worker), f"~/{cluster.folder}/files"
    sent, back = cluster.scratch / "sent", cluster.scratch / "back"
    for name, content in _FILES.items():
        (sent / name).parent.mkdir(parents=True, exist_ok=True)
        (sent / name).write_bytes(content)
    await driver.upload(await Scanner().scan(sent), there)
    await driver.upload(await Scanner().scan(sent / "plain"), f"{there}/renamed")
    await driver.download(there, back / "all")
    await driver.download(f"{there}/plain", back / "as")
    await driver.download(f"{there}/plain", back / "into", into=True)
    wanted = {f"all/{name}": content for name, content in _FILES.items()}
    wanted |= dict.fromkeys(("all/renamed", "as", "into/plain"), _FILES["plain"])
    found = _contents(back)
    expect_equal("the files", sorted(found), sorted(wanted))
    expect(found == wanted, "the contents of the files were changed")
    missing = driver.download(f"{there}/missing", back / "missing")
    await expect_error("a missing source", RayClusterError, missing)


def _contents(folder: Path) -> dict[str, bytes]:
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


async def forwarding(cluster: KitCluster) -> None:
    """`forward` gives an address on this machine that leads to a port of the node."""
    head, _ = await cluster.nodes()
    reader, writer = await asyncio.open_connection(
        *await cluster.provider.driver(head).forward(_dashboard(head))
    )
    with contextlib.closing(writer):
        writer.write(b"GET /api/gcs_healthz HTTP/1.0\r\n\r\n")
        expect_equal("the dashboard's answer", (await reader.readline())[:5], b"HTTP/")


def _dashboard(head: Node) -> tuple[str, int]:
    if head.head.dashboard is None:
        raise AssertionError("the head shows no dashboard; the suite needs ray[default] there")
    return head.head.dashboard


async def _api(cluster: KitCluster) -> RayApi:
    head, _ = await cluster.nodes()
    _dashboard(head)
    return await cluster.provider.driver(head).ray_api()


async def ray_nodes(cluster: KitCluster) -> None:
    """Ray's API lists the nodes under the ids that observing gives."""
    ids = [node.state.raylet.node_id if node.state.raylet else "" for node in await cluster.nodes()]
    api = await _api(cluster)
    expect_equal("Ray's nodes", sorted(each.node_id for each in await api.nodes()), sorted(ids))
    expect_equal("one node", [each.node_id for each in await api.nodes(ids[1])], ids[1:])
    expect(await api.accepts_jobs(ids[0]), "the head accepts no jobs")


async def jobs(cluster: KitCluster) -> None:
    """A job runs once under its id, and leaves its status, exit code, metadata and log."""
    api, script = await _api(cluster), scripts.FAILING_JOB
    request = JobRequest(id=secrets.token_hex(8), entrypoint=script.text, metadata={"kit": "é"})
    expect_equal("an unknown job", await api.job(request.id), None)
    await api.submit(request)
    await expect_error("a second job with the same id", JobError, api.submit(request))
    info = await _ended(api, request.id)
    expect_equal("its end", (info.status, info.exit_code), (JobStatus.FAILED, script.exit_code))
    expect_equal("its metadata", info.metadata.get("kit"), "é")
    expect(script.stdout in await api.logs(request.id), "its log lacks what it printed")
    expect(request.id in [job.id for job in await api.jobs()], "the list of jobs lacks it")


async def stopping_jobs(cluster: KitCluster) -> None:
    """A running job counts as work, its log can be followed, and it can be stopped."""
    api, script = await _api(cluster), scripts.SLOW_JOB
    request = JobRequest(id=secrets.token_hex(8), entrypoint=script.text)
    await api.submit(request)
    async for _ in Ticks():
        if await _shows(api, request.id, script.stdout):
            break
    expect(request.id in [work.id for work in await api.work()], "the job is not listed as work")
    await api.stop(request.id)
    expect_equal("its end", (await _ended(api, request.id)).status, JobStatus.STOPPED)


async def _shows(api: RayApi, job_id: str, text: str) -> bool:
    log = ""
    async with contextlib.aclosing(api.tail(job_id)) as pieces:
        async for piece in pieces:
            log += piece
            if text in log:
                return True
    return False


async def _ended(api: RayApi, job_id: str) -> JobInfo:
    while (info := await api.job(job_id)) and not info.status.is_terminal:
        await asyncio.sleep(0.1)
    if info is None:
        raise AssertionError("a submitted job is not known")
    return info


async def reopening(cluster: KitCluster) -> None:
    """One user's `close` does not disturb another, and after the last the nodes keep running."""
    before = [node.state.raylet for node in await cluster.nodes()]
    async with holding(cluster.provider, cluster.specs[0], "a user that stays"):
        await cluster.provider.open()
        await cluster.provider.close()
        await (await _api(cluster)).nodes()
    await cluster.updater.close()
    await cluster.updater.__aenter__()
    expect_equal("Ray", [node.state.raylet for node in await cluster.nodes()], before)


async def stopping(cluster: KitCluster) -> None:
    """`STOP` ends the Ray of that node alone, leaves its record, and is safe to repeat."""
    head, worker = await cluster.nodes()
    for _ in range(2):
        await cluster.provider.driver((await cluster.nodes())[1]).perform(Stop(), Reporter())
    head_now, worker_now = await cluster.nodes()
    expect_equal("the worker's Ray", worker_now.state.raylet, None)
    expect_equal("the worker's record", worker_now.state.record, worker.state.record)
    expect_equal("the head's Ray", head_now.state.raylet, head.state.raylet)


async def cleaning(cluster: KitCluster) -> None:
    """A teardown leaves no record, Ray, container or lock, and `REMOVE` is safe to repeat."""
    await cluster.updater.down(cluster.config)
    for node in await cluster.nodes():
        state = node.state
        left = {"record": state.present, "Ray": state.raylet, "container": state.container}
        expect_equal(f"what is left on {node.name}", [key for key in left if left[key]], [])
        if not state.lacks_machine:
            await cluster.provider.driver(node).perform(Remove(), Reporter())
    expect_equal("the nodes", await cluster.listed(), [])
    await hold_once(cluster.provider, cluster.specs[0])
