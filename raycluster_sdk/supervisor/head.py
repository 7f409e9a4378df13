"""The head's supervisor. It decides when the cluster ends, and which workers may start."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from raycluster_sdk.supervisor.rules import (
    TICK_S,
    Failed,
    Look,
    Message,
    Place,
    Supervisor,
    is_on_ready,
    span,
)
from raycluster_sdk.supervisor.stored import Memory, Orders

_CALLS_PER_S = 15
# How long `on_ready` waits for a worker that has not called, as its host may be booting.
_LATE_WORKER_S = 60
# How long an ended head waits for workers that still call.
_LEAVING_S = 300


@dataclass(frozen=True)
class _Call:
    """A worker's last call. The times are by our clock."""

    heard: float
    looked: float
    session: str
    may_join: bool


class HeadSupervisor(Supervisor):
    def __init__(self, place: Place, orders: Orders, memory: Memory) -> None:
        super().__init__(place, orders, memory)
        # `answer` runs on other threads. It only ever adds to these, and changes nothing else.
        self._calls: dict[str, _Call] = {}
        self._addresses = dict(self.memory.workers)
        self._events: collections.deque[Message] = collections.deque(maxlen=200)
        self._used_elsewhere = -math.inf
        self._has_seen_ray = False
        self._is_starting = False
        self._started = place.now()
        # When the workers were asked for a last look, and when they were told of the end.
        self._asked: float | None = None
        self._told = place.now() if self.memory.ended else None

    def answer(self, call: Message, address: str) -> Message:
        now, name, record = self.place.now(), call["node"], self.place.record()
        ray, roster = self.ray, record.get("roster", {})
        serves = ray and ray.node_id and ray.gcs and not self._is_starting
        reply: Message = {"pause_s": self._pause_s, "age_s": self.age_s}
        reply["session"] = ray.session if ray and serves else ""
        reply["look"] = self._asked is not None
        reply["ended"] = "" if self._told is None else self.memory.reason
        reply["is_member"] = not roster or name in _members(record)
        if not (roster and reply["is_member"]) or roster.get("down"):
            reply["wait"] = "it is no longer a member of the cluster"
        elif name in roster["cordoned"]:
            reply["wait"] = "it is cordoned"
        elif call["life"] != record["life"]:
            reply["wait"] = "the head was set up anew without it, so only up() starts it"
        may_join = "wait" not in reply and call["may_join"]
        if may_join and call["session"] != reply["session"] and self.place.is_locked():
            reply["wait"] = "somebody is changing the cluster"
        if reply["is_member"]:
            heard = -math.inf if call["has_left"] else now
            self._calls[name] = _Call(heard, now - call["looked_s"], call["session"], may_join)
            self._addresses[name] = address
            self._used_elsewhere = max(self._used_elsewhere, now - call["quiet_s"])
        self._events.extend(call["events"])
        return reply

    def act(self) -> None:
        self._take_in_calls()
        self._has_seen_ray |= bool(self.ray and self.ray.gcs)
        if self._end_if_due() or self.ray is None:
            return
        if self._fault():
            if self.may_heal() and self._was_not_taken_down():
                self._restart_under_lock()
        elif not self.memory.owed:
            self.settle()
        elif self.may_run_hook() and not self.place.is_locked() and self._is_hooks_turn():
            self.run_hook()

    def wind_up(self) -> None:
        self._take_in_calls()
        assert self._told is not None
        if not self.place.lock() or (self._heard() and self.place.now() < self._told + _LEAVING_S):
            return
        for procedure in ("finish", "release", "retire"):
            self.place.run(procedure, self.goes_on_ending)
        self.place.unlock()
        self.is_done = True

    def has_work(self, ray: Look) -> tuple[bool, str]:
        if self.place.is_locked():
            return True, ""
        if ray.gcs:
            return self.place.work("" if ray.node_id else self.memory.node_id)
        # Without its GCS a cluster has no work, unless the workers are keeping it for its return.
        waiting = any(call.session for call in self._heard().values())
        return self.orders.keeps_state and waiting, ""

    def goes_on(self) -> bool:
        return super().goes_on() and not self._is_too_old

    @property
    def _is_too_old(self) -> bool:
        return bool(self.orders.max_s and self.age_s >= self.orders.max_s)

    @property
    def _pause_s(self) -> float:
        return max(TICK_S, len(self._addresses) / _CALLS_PER_S)

    def _heard(self) -> dict[str, _Call]:
        """The workers that are still calling."""
        since = self.place.now() - 3 * self._pause_s - TICK_S
        return {name: call for name, call in self._calls.copy().items() if call.heard > since}

    def _take_in_calls(self) -> None:
        while self._events:
            self.place.log(self._events.popleft())
        members = _members(self.place.record())
        self.memory.workers = {x: at for x, at in self._addresses.copy().items() if x in members}

    def _end_if_due(self) -> bool:
        place, orders, memory = self.place, self.orders, self.memory
        if orders.max_s and memory.began is not None:
            memory.ends = memory.began + orders.max_s
        is_idle = self._is_idle_for_long()
        if not ((is_idle or self._is_too_old) and place.lock()):
            return False
        self.look()
        if self._is_too_old:
            reason = f"it had reached its age of {span(orders.max_s or 0)} (max_hours)"
        elif self._is_idle_for_long():
            reason = f"it had been idle for {span(orders.idle_s or 0)} (idle_minutes)"
        else:
            place.unlock()
            return False
        self.report("end", f"ended the cluster, as {reason}")
        self.end(reason)
        self._told = place.now()
        return True

    def _is_idle_for_long(self) -> bool:
        """Only once each worker has had another look, since a command may just have begun there."""
        if not self.orders.idle_s:
            return False
        now, memory = self.place.now(), self.memory
        quiet_s = now - max(self.quiet_since, self._used_elsewhere)
        left = self.orders.idle_s - quiet_s
        if quiet_s < self._pause_s + TICK_S and left > 0:
            memory.ends_if_idle = None
        elif abs(self.place.time() + left - (memory.ends_if_idle or 0)) > TICK_S:
            memory.ends_if_idle = self.place.time() + left
        if left > 0:
            self._asked = None
            return False
        asked = self._asked = now if self._asked is None else self._asked
        return all(call.looked >= asked for call in self._heard().values())

    def _fault(self) -> str:
        """What calls for a restart. A GCS that lives is only stopped if no work goes with it."""
        ray = self.ray
        if ray is None or (ray.gcs and ray.node_id):
            return ""
        if ray.gcs:
            return "its raylet had died"
        return "its GCS had died" if self._has_seen_ray else "it was not running, as after a reboot"

    def _restart_under_lock(self) -> None:
        if not self.place.lock():
            return
        self._is_starting = True
        try:
            self.look()
            if not (why := self._fault()):
                return
            loses_state = self.ray and self.ray.gcs and not self.orders.keeps_state
            if loses_state and self.place.work(self.memory.node_id)[0]:
                raise Failed("its raylet has died, but a restart would end running work")
            self.restart(why)
            self._started = self.place.now()
        finally:
            self._is_starting = False
            self.place.unlock()

    def _was_not_taken_down(self) -> bool:
        """A `down` that missed this host has left workers whose hosts are on, and do not call."""
        heard = self._heard()
        silent = [at for name, at in self.memory.workers.items() if name not in heard]
        if self._has_seen_ray or len(heard) > len(silent):
            return True
        if self.place.count_awake(silent) < max(len(heard), 1):
            return True
        self.memory.trouble = "it waits for its workers' supervisors; was the cluster taken down?"
        self.postpone()
        return False

    def _is_hooks_turn(self) -> bool:
        """`on_ready` waits for the workers to join."""
        if not is_on_ready(self.memory.owed[0]):
            return True
        heard, waited = self._heard(), self.place.now() - self._started
        if waited < _LATE_WORKER_S and self.memory.workers.keys() - heard.keys():
            return False
        joined = (call.session == self.memory.session for call in heard.values() if call.may_join)
        return all(joined) or waited > self.orders.ready_timeout_s


def _members(record: Message) -> set[str]:
    return {each["name"] for each in record.get("roster", {}).get("members", ())}
