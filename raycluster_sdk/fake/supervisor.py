"""A node of the fake as its supervisor sees it. The rules are the real ones."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import attrs

from raycluster_sdk.concurrency import now
from raycluster_sdk.errors import CommandError
from raycluster_sdk.fake.node import FakeNode
from raycluster_sdk.fake.ray import scripted
from raycluster_sdk.fake.services import FakeService
from raycluster_sdk.fake.world import FakeHost, World, lock_name
from raycluster_sdk.model.record import Record, encode
from raycluster_sdk.model.service import Launcher, ServiceState
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.supervisor import Supervisor, ending_of, memory_of
from raycluster_sdk.node.supervisor_orders import SERVE, after_start, orders_for, supervisor_key
from raycluster_sdk.supervisor import stored
from raycluster_sdk.supervisor.head import HeadSupervisor
from raycluster_sdk.supervisor.rules import TICK_S, Failed, Look, Message
from raycluster_sdk.supervisor.worker import WorkerSupervisor


class FakeSupervisor(FakeService):
    """The `Place` of `supervisor/rules.py`. `start` starts the node's Ray."""

    def __init__(
        self,
        service: Supervisor,
        launcher: Launcher,
        node: Node,
        world: World,
        start: Callable[[], None],
    ) -> None:
        super().__init__(service, launcher)
        self._node, self._world, self._start = node, world, start
        self._host: FakeHost = world.host_of(node)
        self._model: FakeNode = self._host.node(node.spec)
        self._key = node.spec.cluster, lock_name(node)
        self._orders = orders_for(service, node, secrets.token_hex(8))
        self._secret = supervisor_key(node)
        self._holder = f"the cluster's supervisor ({self._orders.stamp})"
        former = self._model.services.get(service.name)
        self._memory = memory_of(former.state().report if former else "")
        if isinstance(former, FakeSupervisor):
            former.end()
        self._epoch = time.time() - now()
        self._is_stopped = False
        self._record: tuple[Record | None, Message] = None, {}
        self._seen = Look()
        self.rules: HeadSupervisor | WorkerSupervisor
        self._timer: asyncio.TimerHandle | None = None
        self._begin()
        self.resume()

    def state(self) -> ServiceState:
        return attrs.evolve(super().state(), report=stored.dumps(self._memory), seen=self.time())

    def resume(self, after: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(after, self._tick)

    def hold_back(self) -> None:
        self._is_stopped = True
        if self._memory.ended:
            self.end()

    def end(self) -> None:
        self.is_running = False
        self.unlock()

    def reboot(self) -> None:
        """A job cannot reboot, so there only Ray has crashed."""
        lease = self._node.state.lease
        if self.is_running and not (lease and lease.is_job):
            super().reboot()
            self.unlock()
            self._begin()

    def _tick(self) -> None:
        there = (model.services.get(Supervisor.name) for model in self._host.nodes.values())
        if self.is_running and self in there:
            if not self._host.is_off:
                self.rules.tick()
            self.is_running = not self.rules.is_done
            self.resume(TICK_S)
        else:
            self.end()

    def _begin(self) -> None:
        kind = HeadSupervisor if self._orders.is_head else WorkerSupervisor
        self.rules = kind(self, self._orders, self._memory)
        self._memory = self.rules.memory

    def now(self) -> float:
        return now()

    def time(self) -> float:
        return self._epoch + now()

    def look(self) -> Look:
        self._seen = self._look()
        return self._seen

    def has_changed(self) -> bool:
        return self._seen != self._look()

    def record(self) -> Message:
        record = self._model.record
        if record is not self._record[0]:
            stored_form = json.loads(encode(record))["record"] if record else None
            self._record = record, {**stored_form, "written": now()} if stored_form else {}
        return self._record[1]

    def work(self, lost: str) -> tuple[bool, str]:
        ray, head = self._model.ray, self._model.head
        if ray is None or head is None or head.dashboard is None:
            raise Failed("Ray's dashboard gives no answer, so work cannot be ruled out")
        # The fake's tasks and objects have no job, and stand for one.
        jobs = not lost and any(not job.info.status.is_terminal for job in ray.submitted.values())
        busy = (
            jobs
            or ray.placed
            or ray.applications
            or ray.demand.pending
            or ray.demand.placement_groups
        )
        return bool(busy), str(len(ray.submitted))

    def run(self, procedure: str, is_wanted: Callable[[], bool]) -> None:
        model, settings = self._model, self._node.spec.settings
        spec, lease = self._node.spec, self._node.state.lease
        name, hooks = procedure, after_start(self._node)
        if name == "wake" and lease and lease.hold_test and not self._host.is_claimed_for(spec):
            raise Failed("the test that it holds its machine ended with status 1")
        if name in ("stop", "finish"):
            model.stop()
        if name == "finish":
            model.services = {Supervisor.name: self}
            self._host.doors.pop(model.cluster, None)
        if name in ("wake", "finish") and model.container:
            model.container = attrs.evolve(model.container, running=name == "wake")
        elif name == "release" and lease and lease.release_command:
            self._world.give_back(self._node, ending_of(stored.dumps(self._memory)))
        elif name == "pre_stop":
            self._play(*settings.pre_stop)
        elif name == SERVE:
            if model.ray and model.serve_document:
                model.ray.serve.deploy(model.serve_document)
        elif name in hooks:
            self._play(hooks[name])
        elif name == "start":
            self._play(*settings.start_commands)
            try:
                self._start()
            except CommandError:
                raise Failed("its start command ended with status 1") from None

    def turn(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def is_stopped(self) -> bool:
        return self._is_stopped

    def mark_stopped(self) -> None:
        self._is_stopped = True

    def is_locked(self) -> bool:
        return self._host.locks.get(self._key, self._holder) != self._holder

    def lock(self) -> bool:
        return self._host.locks.setdefault(self._key, self._holder) == self._holder

    def unlock(self) -> None:
        if self._host.locks.get(self._key) == self._holder:
            del self._host.locks[self._key]

    def call_head(self, message: Message) -> Message | None:
        there = self._world.by_address.get(self._node.head.ip)
        if there is None or there.is_off or not self._orders.has_started:
            return None
        for model in there.nodes.values():
            theirs = model.services.get(Supervisor.name)
            if not (isinstance(theirs, FakeSupervisor) and theirs._secret == self._secret):
                continue
            if isinstance(theirs.rules, HeadSupervisor) and theirs.is_running:
                return theirs.rules.answer(message, self._host.address)
        return None

    def count_awake(self, addresses: list[str]) -> int:
        return sum(not self._world.by_address[each].is_off for each in addresses)

    def remember(self, memory: stored.Memory) -> None:
        self._memory = memory

    def log(self, event: Message) -> None:
        self._model.supervisor_events = [*self._model.supervisor_events, event][
            -stored.KEPT_EVENTS :
        ]

    def _look(self) -> Look:
        model, ray = self._model, self._model.ray
        if ray is not None:
            ray.settle()
        return Look(
            node_id=model.node_id if model.is_running else "",
            session=ray.session if ray and model.is_running else "",
            gcs=model.head is not None,
            commands=model.commands_running > 0,
            used=str(model.commands_begun),
        )

    def _play(self, *commands: str) -> None:
        """They take no time here."""
        for command in commands:
            if (outcome := scripted(self._world.commands, command)) and outcome.exit_code:
                raise Failed(f"it ended with status {outcome.exit_code}")
