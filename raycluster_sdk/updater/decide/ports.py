"""Choosing the ports of the nodes that are about to start."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from raycluster_sdk.config.network import parse_port_range
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import digest, split_address
from raycluster_sdk.model.network import HEAD_PORTS, NODE_PORTS, WORKER_PORT_FLAGS
from raycluster_sdk.model.plan import Action
from raycluster_sdk.model.spec import NodeSpec, Settings
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.model.steps import Step
from raycluster_sdk.updater.decide.diff import Diff
from raycluster_sdk.updater.decide.snapshot import Snapshot

_RAY_DEFAULTS = {
    "gcs": 6379,
    "dashboard": 8265,
    "client": 10001,
    "autoscaler_metrics": 44217,
    "dashboard_metrics": 44227,
    "agent": 52365,
}
# Callers and Prometheus may have noted these, and a kept state holds the port of its GCS.
_NOTED = (*HEAD_PORTS, "metrics")
_RAY_WORKER_PORTS = range(10002, 20000)
# Above Ray's worker ports, and below the ones that the kernel hands out.
_SPARE_PORTS = range(20000, 32000)
_FEWEST_WORKER_PORTS = 4
# For a head's services, and some worker processes.
_ENOUGH_FOR_A_HEAD = 30

Ports = Mapping[str, int]


class PortChooser:
    """Gives each node its ports, by the names in `HEAD_PORTS` and `NODE_PORTS`.

    A node's services take the top of a range and its worker processes the rest, from
    `min_worker` to `max_worker`. The range is `ray.port_range`, or else Ray's documented one for
    workers. Nodes on one machine each get a slice of it.

    The same nodes get the same ports, in each plan and at each start, as long as those are free.
    """

    def __init__(self, snapshot: Snapshot, planned: Iterable[Action] = ()) -> None:
        self._snapshot = snapshot
        self._states = dict(snapshot.states)
        self._chosen: dict[str, Ports] = {each.node: each.ports for each in planned if each.ports}
        self._head = snapshot.layout.head
        self._neighbours: dict[str, list[str]] = collections.defaultdict(list)
        for name in dict.fromkeys((self._head, *snapshot.specs)):
            if snapshot.layout.allows(name):
                self._neighbours[self._state(name).machine or name].append(name)

    def ports(self, name: str) -> Ports:
        """The same answer each time. Raises `ConfigError` if the node's slice is too small."""
        if name not in self._chosen:
            if name != self._head and self._head in self._sharing(name):
                self.ports(self._head)
            self._chosen[name] = self._choose(self._snapshot.specs[name], self._state(name))
        return self._chosen[name]

    def learn(self, name: str, state: NodeState) -> None:
        """The node has a new machine, so its ports are chosen anew."""
        self._sharing(name).remove(name)
        self._states[name] = state
        self._sharing(name).append(name)
        self._chosen.pop(name, None)

    def is_shared(self, name: str) -> bool:
        return len(self._sharing(name)) > 1

    def spare(self, name: str, *, starts: bool) -> list[int]:
        """Ports for a short-lived listener, from those of the node's worker processes.

        A firewall lets them through, and a raylet passes over one that is in use.
        """
        record, settings = self._state(name).record, self._snapshot.specs[name].settings
        ports = self.ports(name) if starts else record.ports if record else {}
        pool = parse_port_range(settings.port_range) if settings.port_range else _RAY_WORKER_PORTS
        if ports.get("min_worker"):
            pool = range(ports["min_worker"], ports["max_worker"] + 1)
        return [port for port in pool[len(pool) // 2 :][:50] if port not in ports.values()]

    def for_serve(self, name: str) -> int:
        """The port of Serve's own proxy, on a head that was started without `serve`."""
        busy = self._state(name).busy_ports
        return next(port for port in reversed(self.spare(name, starts=False)) if port not in busy)

    def _choose(self, spec: NodeSpec, state: NodeState) -> Ports:
        settings, sharing = spec.settings, self._sharing(spec.name)
        gcs = self._snapshot.specs[self._head].settings.port
        # Defaults suit a cluster that is alone on its hosts; others would race for them.
        alone = not Node(spec, state, Head()).has_host or gcs == _RAY_DEFAULTS["gcs"]
        theirs = _users_worker_ports(settings)
        beside = self._of_other_side(spec, state)
        share = _beside(spec, self._share(spec, alone=alone and not state.strangers), beside)
        # Users who place some of the ports themselves get Ray's own behaviour for the rest.
        as_ray = not settings.port_range and (
            gcs == "auto" or theirs is not None or bool(settings.start_commands)
        )
        last = state.record.ports if state.record else {}
        # The node's own Ray is about to let go of its ports.
        taken = set(state.busy_ports) - set(last.values() if state.starting else ())
        taken.update(theirs or (), beside)
        for other in sharing:
            taken.update(_named_ports(self._snapshot.specs[other].settings).values())
            taken.update(self._chosen.get(other, {}).values())

        door = split_address(self._snapshot.specs[self._head].settings.front_door or "")
        taken.update(door[1:] if door else ())
        serve = ("serve",) if settings.front_door else ()
        fixed = {*_RAY_DEFAULTS, *serve}
        # Start commands may add flags, and so give any spare port to worker processes.
        if not (settings.start_commands or taken.issuperset(_SPARE_PORTS)):
            fixed.add("metrics")
        ports = {key: port for key, port in _named_ports(settings).items() if port not in beside}
        if "gcs" in last and _resumes_as_it_was(spec, state):
            ports["gcs"] = last["gcs"]
        for service in (*(HEAD_PORTS if spec.is_head else ()), *NODE_PORTS, *serve):
            if service in ports or (as_ray and service not in fixed):
                continue
            liked = [last[service]] if service in last and service in _NOTED else []
            candidates: Iterator[int]
            if settings.port_range or (service in NODE_PORTS and not as_ray):
                kept = service == "gcs" and settings.persist_head
                liked = [port for port in liked if kept or port in share]
                candidates = itertools.chain(liked, reversed(share))
            else:
                if alone and (service in HEAD_PORTS or (service == "agent" and len(sharing) == 1)):
                    liked.append(_RAY_DEFAULTS[service])
                # Clusters and users that share a host must not begin with the same ports.
                seed = digest([spec.cluster, spec.name, state.home, service])
                first = int(seed, 16) % len(_SPARE_PORTS)
                candidates = itertools.chain(liked, _SPARE_PORTS[first:], _SPARE_PORTS[:first])
            port = next((port for port in candidates if port not in taken), None)
            if port is None:
                raise _too_few(spec, share, len(sharing))
            ports[service] = port
            taken.add(port)

        if theirs is not None:
            return ports
        if as_ray and (gcs == "auto" or len(sharing) > 1):
            return {**ports, "min_worker": 0, "max_worker": 0}
        # Ray refuses any other port of the node inside the range of its workers.
        workers = _widest_gap(_RAY_WORKER_PORTS if as_ray else share, ports.values())
        if len(workers) < _FEWEST_WORKER_PORTS:
            raise _too_few(spec, share, len(sharing))
        return {**ports, "min_worker": workers[0], "max_worker": workers[-1]}

    def _share(self, spec: NodeSpec, *, alone: bool) -> range:
        pool = _RAY_WORKER_PORTS
        if spec.settings.port_range:
            pool = parse_port_range(spec.settings.port_range)
        elif not alone:
            # Clusters that start side by side must not begin with the same ports.
            margin = 1 + int(digest(spec.cluster), 16) % 200 * 10
            pool = pool[margin:-margin]
        sharing = self._sharing(spec.name)
        index = sharing.index(spec.name)
        return pool[len(pool) * index // len(sharing) : len(pool) * (index + 1) // len(sharing)]

    def _of_other_side(self, spec: NodeSpec, state: NodeState) -> set[int]:
        """The ports that the nodes of the cluster's other side have on this machine."""
        other, found = self._snapshot.other, set[int]()
        if other is None or not Node(spec, state, Head()).has_host:
            return found
        for twin in other.states.values():
            if twin.record and twin.starting and twin.machine == state.machine:
                ports = twin.record.ports
                found.update(ports.values())
                found.update(range(ports.get("min_worker", 0), ports.get("max_worker", 0)))
        return found - {0}

    def _sharing(self, name: str) -> list[str]:
        return self._neighbours[self._state(name).machine or name]

    def _state(self, name: str) -> NodeState:
        return self._states.get(name) or NodeState()


def with_ports(diff: Diff) -> Diff:
    """Give its ports to each node that starts. One that waits for a machine gets them with that."""
    chooser = PortChooser(diff.snapshot)

    def completed(action: Action) -> Action:
        if Step.START in action.steps and Step.ACQUIRE not in action.steps:
            # Too few ports fail that node alone, when the hosts are checked.
            with contextlib.suppress(ConfigError):
                return attrs.evolve(action, ports=chooser.ports(action.node))
        return action

    actions = tuple(map(completed, diff.plan.actions))
    return attrs.evolve(diff, plan=attrs.evolve(diff.plan, actions=actions))


def _beside(spec: NodeSpec, share: range, other_side: Collection[int]) -> range:
    """The part of a node's share that it has to itself, also while two heads run."""
    if other_side:
        gap = _widest_gap(share, other_side)
        if len(gap) >= _ENOUGH_FOR_A_HEAD or spec.settings.port_range:
            return gap
        return _widest_gap(_SPARE_PORTS[len(_SPARE_PORTS) // 2 :], other_side)
    half = len(share) // 2
    hands_over = spec.is_head and spec.config.update.strategy == "handover"
    return (
        share[half:]
        if hands_over and spec.settings.port_range and half >= _ENOUGH_FOR_A_HEAD
        else share
    )


def _resumes_as_it_was(spec: NodeSpec, state: NodeState) -> bool:
    """Whether the head finds a kept state, whose GCS a handover may have put at another port."""
    record, port = state.record, spec.settings.port
    if not (record and record.gcs_epoch and record.roster.turn and spec.settings.keeps_gcs_state):
        return False
    return (record.shown("port") or str(_RAY_DEFAULTS["gcs"])) == str(port)


def _named_ports(settings: Settings) -> dict[str, int]:
    """The ports that the config sets by name."""
    services = {**HEAD_PORTS, **NODE_PORTS} if settings.role == "head" else NODE_PORTS
    given: dict[str, object] = {**settings.env, **settings.start_params}
    given |= {"port": settings.port, "dashboard-port": settings.dashboard_port}
    return {
        service: int(str(given[key]))
        for service, key in services.items()
        if str(given.get(key)).isdecimal()
    }


def _users_worker_ports(settings: Settings) -> Collection[int] | None:
    """The ports that the config gives to worker processes; None if it leaves that to us."""
    least, most, listed = (settings.start_params.get(flag) for flag in WORKER_PORT_FLAGS)
    if least is None and most is None and listed is None:
        return None
    try:
        if listed is not None:
            return [int(port) for port in str(listed).split(",")]
        first = _RAY_WORKER_PORTS[0] if least is None else int(str(least))
        final = _RAY_WORKER_PORTS[-1] if most is None else int(str(most))
    except ValueError:
        # Ray will say what is wrong with them.
        return ()
    return range(first, min(final or 65535, 65535) + 1) if first > 0 else ()


def _widest_gap(ports: range, used: Collection[int]) -> range:
    edges = [ports.start - 1, *sorted(port for port in used if port in ports), ports.stop]
    return max((range(low + 1, high) for low, high in itertools.pairwise(edges)), key=len)


def _too_few(spec: NodeSpec, share: range, nodes: int) -> ConfigError:
    split = f", since {nodes} nodes share its machine" if nodes > 1 else ""
    return ConfigError(
        f"{spec.name}: too few of its {len(share)} ports ({share.start}-{share.stop - 1}{split})"
        " are free for Ray's services and worker processes. Widen ray.port_range; a few hundred"
        " ports for each node on a machine are usual"
    )
