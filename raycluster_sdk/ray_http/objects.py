"""Which nodes Ray's live objects depend on.

Ray's table of object references is always current, but names no location. Its figures for each
node's store do, but are 5 to 15 s old. So a location is worked out from the object's id, which
begins with the id of the task that made it: the primary copy stays on that task's node, in memory
or spilled. Only for what that leaves open do we wait for Ray's next report.

The table cannot be had for one node, and a long one takes Ray seconds to write. So it is counted
first, and a long one is not fetched. Any node may then hold objects, until a new report denies it.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence

import attrs

from raycluster_sdk.concurrency import Ticks, gather
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.ray_http import replies
from raycluster_sdk.ray_http.http import LIVE_WORKERS, Http
from raycluster_sdk.ray_http.replies import Row

# A smaller result stays in its owner's memory, and never enters a store.
_SMALLEST_STORED_RESULT = 100 * 1024
# An object's number within its task is above this if it came from `ray.put`.
_LAST_RESULT_NUMBER = 100_000_000
# Without this, one frozen node would hold the table up for 24 s.
_RAYLET_TIMEOUT_S = "5"
_MOST_REFERENCES = 1000
# For more tasks than this, it is cheaper to list all of their job's.
_ASKED_ONE_BY_ONE = 32
_NEXT_REPORT_S = 7
_TASK_LAG_S = 2


@attrs.define
class Store:
    """The objects that would be lost with one node.

    `exact` is false if there may be more, and `assumed` is true if there may be none. `internal`
    is true if none of them is the user's.
    """

    count: int = 0
    size: float = 0
    job_ids: set[str] = attrs.field(factory=set)
    exact: bool = True
    internal: bool = False
    assumed: bool = False

    def __str__(self) -> str:
        if not self.exact:
            return f"objects, {_size(self.size)}" if self.size > 1 else "objects of unknown size"
        count = f"{self.count} object{'' if self.count == 1 else 's'}"
        return f"{count}, {_size(self.size)}" if self.size else count


@attrs.frozen
class References:
    """One row for each process that refers to an object."""

    rows: Sequence[Row] = ()
    # The table is too long to fetch, or some node did not answer.
    truncated: bool = False
    partial: bool = False


@attrs.frozen
class _Object:
    id: str
    size: int
    # The owner's row. It is missing where only other processes still refer to the object.
    owner: Row | None

    @property
    def in_store(self) -> bool:
        return _is_put(self.id) or not 0 < self.size < _SMALLEST_STORED_RESULT


def _is_put(object_id: str) -> bool:
    return int.from_bytes(bytes.fromhex(object_id[48:]), "little") > _LAST_RESULT_NUMBER


async def references(http: Http) -> References:
    try:
        # No row has this address, so Ray only counts.
        table = await http.table("objects", {"ip": "none"}, timeout=_RAYLET_TIMEOUT_S)
        if 0 < table["total"] <= _MOST_REFERENCES:
            table = await http.table("objects", {}, timeout=_RAYLET_TIMEOUT_S)
    except UnreachableError:
        # As when the only raylet is dead. If it is the dashboard, the other tables fail too.
        return References(partial=True)
    if table["total"] > _MOST_REFERENCES:
        return References(truncated=True)
    return References(table["result"], partial=bool(table.get("partial_failure_warning")))


async def summarize(http: Http, node_id: str | None) -> dict[str, Store]:
    """By node id, from Ray's report alone. Only for a single node is the next one waited for."""
    nodes = await http.rows("nodes", state="ALIVE", node_id=node_id)
    sizes = await _reported(http, nodes, wait=False)
    if node_id and not sizes:
        sizes = await _reported(http, nodes, wait=True)
    stores = {each: Store(size=size, exact=False) for each, size in sizes.items()}
    unsure = () if node_id else (row["node_id"] for row in nodes)
    return {each: Store(exact=False, assumed=True) for each in unsure} | stores


async def locate(
    http: Http, seen: References, actors: Sequence[Row], helpers: Sequence[Row]
) -> dict[str, Store]:
    """By node id. What Ray's own `helpers` own only shows where a node holds nothing else."""
    objects = _finished(seen.rows)
    if not (objects or seen.partial):
        return {}
    nodes = await http.rows("nodes", state="ALIVE")
    processes = await _Processes.of(http, nodes, actors, objects)
    homes = {each.id: processes.home(each) for each in objects if each.in_store}
    homes |= await _by_task(http, homes)
    of_helpers = {
        each.id: homes.pop(each.id, None) for each in objects if processes.is_among(each, helpers)
    }
    objects = [each for each in objects if each.id not in of_helpers]
    unplaced = None in homes.values()
    reported = await _reported(http, nodes, wait=unplaced) if unplaced or seen.partial else {}
    # A task that has just ended is listed by now, whereas its node's figures may still be older.
    homes |= await _by_task(http, homes)

    stores: dict[str, Store] = collections.defaultdict(Store)
    for each in objects:
        for node_id in {homes.get(each.id), processes.idle_owner(each)}:
            if node_id is not None:
                store = stores[node_id]
                store.count, store.size = store.count + 1, store.size + max(each.size, 0)
                store.job_ids.add(each.id[40:48])
    for node_id, size in reported.items():
        if node_id not in stores:
            stores[node_id] = Store(size=size, exact=False)
    # They keep a drained raylet from leaving, so a drain has to know that it need not wait.
    for node_id, count in collections.Counter(filter(None, of_helpers.values())).items():
        stores.setdefault(node_id, Store(count=count, internal=True))
    return {row["node_id"]: stores[row["node_id"]] for row in nodes if row["node_id"] in stores}


def _finished(rows: Iterable[Row]) -> list[_Object]:
    """Each object once, without actor handles and results that are still to come."""
    holders = collections.defaultdict(list)
    for row in rows:
        if row["reference_type"] != "ACTOR_HANDLE":
            holders[row["object_id"]].append(row)
    found = []
    for object_id, held in holders.items():
        # Only the owner knows the task's status.
        owner = next((row for row in held if row["task_status"] not in ("NIL", "?")), None)
        size = max(row["object_size"] for row in held)
        if owner is None or owner["task_status"] == "FINISHED" or size > 0:
            found.append(_Object(object_id, size, owner))
    return found


@attrs.frozen
class _Processes:
    """Finds the node of an owner, which Ray names by address and pid."""

    _by_ip: dict[str, str]
    _by_pid: dict[tuple[str, int], str]
    _actor_nodes: dict[str, str]
    _actor_pids: set[tuple[str, int]]

    @classmethod
    async def of(
        cls, http: Http, nodes: Sequence[Row], actors: Sequence[Row], objects: Sequence[_Object]
    ) -> _Processes:
        sharing = collections.Counter(row["node_ip"] for row in nodes)
        ambiguous = any(each.owner and sharing[each.owner["ip"]] > 1 for each in objects)
        workers = await http.rows("workers", **LIVE_WORKERS) if ambiguous else ()
        return cls(
            {row["node_ip"]: row["node_id"] for row in nodes if sharing[row["node_ip"]] == 1},
            {(row["ip"], row["pid"]): row["node_id"] for row in workers},
            {row["actor_id"]: row["node_id"] for row in actors},
            {(row["node_id"], row["pid"]) for row in actors},
        )

    def home(self, each: _Object) -> str | None:
        """The node of the primary copy, if it follows from the owner or from an actor."""
        if _is_put(each.id) and each.owner:
            return self._node(each.owner)
        return self._actor_nodes.get(each.id[16:48])

    def idle_owner(self, each: _Object) -> str | None:
        """An object dies with its owner. A driver or an actor is listed as work by itself."""
        if each.owner is None or each.owner["type"] == "DRIVER":
            return None
        node_id = self._node(each.owner)
        return None if (node_id, each.owner["pid"]) in self._actor_pids else node_id

    def is_among(self, each: _Object, actors: Sequence[Row]) -> bool:
        owner = each.owner and (self._node(each.owner), each.owner["pid"])
        return any(owner == (row["node_id"], row["pid"]) for row in actors)

    def _node(self, holder: Row) -> str | None:
        return self._by_ip.get(holder["ip"]) or self._by_pid.get((holder["ip"], holder["pid"]))


async def _by_task(http: Http, homes: Mapping[str, str | None]) -> dict[str, str | None]:
    """The homes that are still open, as far as Ray's list of tasks has them.

    In the id of a `ray.put` object, the attempt's number replaces the task's first byte.
    """
    object_ids = [object_id for object_id, node_id in homes.items() if node_id is None]
    if not object_ids:
        return {}
    task_ids = {object_id[:48] for object_id in object_ids}
    if len(task_ids) <= _ASKED_ONE_BY_ONE and not any(map(_is_put, object_ids)):
        tables = await gather(*(http.rows("tasks", task_id=each) for each in task_ids))
    else:
        job_ids = {object_id[40:48] for object_id in object_ids}
        tables = [await http.rows("tasks", job_id=job_ids.pop() if len(job_ids) == 1 else None)]
    tasks = sorted((row for rows in tables for row in rows), key=lambda row: row["attempt_number"])
    nodes = {row["task_id"][2:]: row.get("node_id") for row in tasks}
    return {object_id: nodes.get(object_id[2:48]) for object_id in object_ids}


async def _reported(http: Http, nodes: Sequence[Row], *, wait: bool) -> dict[str, float]:
    """The bytes of primary copies in each store that has any. Ray counts spilled ones as 1."""
    first = load = replies.load(await http.get("api/cluster_status"), nodes)
    earliest = time.monotonic() + _TASK_LAG_S
    if first and wait:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEXT_REPORT_S):
                async for _ in Ticks(0.3, 0.5):
                    # A drained node leaves as soon as it holds nothing.
                    if len(nodes) == 1 and not await http.rows(
                        "nodes", state="ALIVE", node_id=nodes[0]["node_id"]
                    ):
                        return {}
                    load = replies.load(await http.get("api/cluster_status"), nodes)
                    if load is None or (load.time != first.time and time.monotonic() > earliest):
                        break
    if load is None:
        # What we cannot see counts as there.
        return {row["node_id"]: 0 for row in nodes}
    sizes = {node_id: used.get("object_store_memory") for node_id, used in load.used.items()}
    return {node_id: size for node_id, size in sizes.items() if size}


def _size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"
