"""What the supervisors of a head and of a worker do alike, and what they need of their node."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Dict, Protocol

from raycluster_sdk.supervisor.stored import FORMAT_VERSION, Memory, Orders

Message = Dict[str, Any]
TICK_S = 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5, 300
_AFTER_FAILURE_S = 20
# A Ray that has run for so long has left its crashes behind.
_STEADY_S = 600


@dataclass(frozen=True)
class Look:
    """What runs on the node. `Look()` is nothing."""

    # Of the raylet, if it runs.
    node_id: str = ""
    session: str = ""
    gcs: bool = False
    # The last raylet left because it was drained.
    drained: bool = False
    # Whether a command of `run` is at work, and a text that changes whenever one begins.
    commands: bool = False
    used: str = ""


class Failed(Exception):
    """Its text goes into the history, so it quotes no command and no output."""


class Place(Protocol):
    """The node. A method that can fail raises `Failed`."""

    def now(self) -> float:
        """A steady clock."""

    def time(self) -> float: ...

    def look(self) -> Look: ...

    def has_changed(self) -> bool:
        """Whether the last look may be out of date. This is cheap."""

    def record(self) -> Message:
        """The node's record as it is stored, with `written`, a time; empty if there is none."""

    def work(self, lost: str) -> tuple[bool, str]:
        """Whether Ray has work, and a text that changes whenever a job comes or goes.

        `lost` is the id of the head's raylet, if that has died.
        """

    def run(self, procedure: str, is_wanted: Callable[[], bool]) -> None:
        """Run what the apply has saved under this name, for as long as it is wanted."""

    def turn(self) -> ContextManager[object]:
        """While this is held, a step that stops Ray waits."""

    def is_stopped(self) -> bool:
        """Whether Ray was stopped on purpose since the orders came."""

    def mark_stopped(self) -> None: ...

    def is_locked(self) -> bool:
        """Whether somebody else has the cluster's lock. On the head only."""

    def lock(self) -> bool:
        """Take the lock, or keep it. Tell whether we have it."""

    def unlock(self) -> None: ...

    def call_head(self, message: Message) -> Message | None:
        """The reply of the head's supervisor; None if there is none."""

    def count_awake(self, addresses: list[str]) -> int:
        """How many of these hosts are switched on."""

    def remember(self, memory: Memory) -> None: ...

    def log(self, event: Message) -> None:
        """Add to the history."""


class Supervisor:
    """`tick` is called every `TICK_S`, until `is_done`."""

    def __init__(self, place: Place, orders: Orders, memory: Memory) -> None:
        if memory.stamp != orders.stamp:
            kept = Memory() if memory.ended else memory
            began = kept.began if orders.is_head and orders.age_s is None else None
            memory = Memory(
                stamp=orders.stamp,
                began=(began or place.time() - (orders.age_s or 0)) if orders.max_s else None,
                node_id=kept.node_id,
                session=kept.session,
                # Without a raylet to owe them to, the apply has started Ray and run the hooks.
                owed=[x for x in kept.owed if kept.node_id and x in orders.hooks],
                workers=kept.workers,
            )
        self.place, self.orders, self.memory = place, orders, memory
        self.is_done = False
        # None if the last look failed.
        self.ray: Look | None = None
        self.looked = -math.inf
        self._quiet_since = place.now()
        self._is_busy = True
        self._signs: object = None
        self._tries = 0
        self._tried = self._postponed = -math.inf

    def tick(self) -> None:
        memory, idle_s = self.memory, self.orders.idle_s
        try:
            if memory.ended:
                if self.place.now() >= self._postponed:
                    self.wind_up()
                return
            every = min(30, idle_s / 10) if idle_s else 300
            if self.place.has_changed() or self.place.now() >= self.looked + every:
                self.look()
            self.act()
        except Failed as failure:
            memory.trouble = str(failure)
            self.postpone(_AFTER_FAILURE_S)
        finally:
            self.place.remember(memory)

    def act(self) -> None:
        raise NotImplementedError

    def wind_up(self) -> None:
        raise NotImplementedError

    def has_work(self, ray: Look) -> tuple[bool, str]:
        """Beside commands; as `Place.work`."""
        raise NotImplementedError

    def goes_on(self) -> bool:
        """Asked again and again while a start or a hook runs."""
        return not self.place.is_stopped()

    def report(self, operation: str, summary: str, ok: bool = True) -> Message:
        event = {"format_version": FORMAT_VERSION, "time": self.place.time(), "user": "supervisor"}
        event.update(operation=operation, summary=summary, ok=ok)
        self.place.log(event)
        return event

    def look(self) -> None:
        """Look at Ray, and for signs of use. What cannot be seen counts as use."""
        place, memory, was_busy = self.place, self.memory, self._is_busy
        self.ray, self._is_busy = None, True
        try:
            ray = self.ray = place.look()
            if ray.node_id and ray.node_id != memory.node_id:
                if memory.node_id:
                    memory.owed = []
                elif ray.session == memory.session or not memory.owed:
                    memory.owed = [x for x in memory.owed if x != _IF_EMPTY]
                else:
                    hooks = self.orders.hooks
                    memory.owed = [x for x in hooks if x in memory.owed or is_on_ready(x)]
                memory.node_id, memory.session = ray.node_id, ray.session
            if ray.drained:
                place.mark_stopped()
            if self.orders.idle_s:
                record = place.record()
                # A Ray that was started after our orders may be where we do not look.
                pending = record.get("pending", ())
                unseen = "services" in pending and "start" not in pending
                busy, jobs = self.has_work(ray)
                moving = bool(record.get("roster", {}).get("handover"))
                self._is_busy = busy or unseen or moving or ray.commands
                signs, self._signs = self._signs, (ray.used, record.get("written"), jobs)
                was_busy |= signs != self._signs
            if not self._tries:
                memory.trouble = ""
        except Failed as failure:
            memory.trouble = str(failure)
        self.looked = place.now()
        if was_busy or self._is_busy:
            self._quiet_since = self.looked

    @property
    def quiet_since(self) -> float:
        return self.place.now() if self._is_busy else self._quiet_since

    @property
    def age_s(self) -> float:
        return 0 if self.memory.began is None else self.place.time() - self.memory.began

    def may_heal(self) -> bool:
        """Whether Ray is meant to run here, and the pause after the last try is over."""
        record, place = self.place.record(), self.place
        if not (self.orders.restart and self.orders.has_started and record) or place.is_stopped():
            return False
        if "start" in record["pending"] or record["drain_reason"] or record["roster"].get("down"):
            return False
        pause = min(_FIRST_PAUSE_S * 2 ** min(self._tries - 1, 10), _LONGEST_PAUSE_S)
        return place.now() >= max(self._tried + pause, self._postponed)

    def postpone(self, seconds: float = _FIRST_PAUSE_S) -> None:
        """Something else has to happen first, and looking for it is not free."""
        self._postponed = self.place.now() + seconds

    def settle(self) -> None:
        """Ray runs, and nothing is owed."""
        self.memory.trouble = self.memory.trouble if self._is_busy else ""
        if self.place.now() > self._tried + _STEADY_S:
            self._tries = 0

    def restart(self, why: str) -> None:
        place, memory, node = self.place, self.memory, self.orders.node
        with place.turn():
            if place.is_stopped():
                return
            self._tries += 1
            owed = [x for x in self.orders.hooks if x in memory.owed or not is_on_ready(x)]
            memory.node_id, memory.owed = "", [*owed, _IF_EMPTY]
            place.remember(memory)
            try:
                for procedure in ("wake", "stop", "start"):
                    place.run(procedure, self.goes_on)
                self.look()
                if not (self.ray and self.ray.node_id):
                    raise Failed("its start commands left no Ray running")
            except Failed as failure:
                if not place.is_stopped():
                    self._failed(f"could not start Ray on {node} ({why}): {failure}")
                    place.run("stop", lambda: not place.is_stopped())
            else:
                memory.trouble = ""
                self.report("restart", f"started Ray on {node} again ({why})")
            finally:
                self._tried = place.now()

    def run_hook(self) -> None:
        """The next one that is owed."""
        hook, node = self.memory.owed[0], self.orders.node
        with self.place.turn():
            try:
                self.place.run(hook, self.goes_on)
            except Failed as failure:
                if not self.place.is_stopped():
                    self._tries, self._tried = self._tries + 1, self.place.now()
                    self._failed(f"{hook} failed on {node}: {failure}")
                return
        del self.memory.owed[0]
        self.memory.trouble = ""
        if is_on_ready(hook) and not self.memory.owed:
            names = (each.split()[0] for each in self.orders.hooks if is_on_ready(each))
            again = " and ".join(dict.fromkeys(names))
            self.report("restart", f"ran {again} again, as the head had come back empty")

    def may_run_hook(self) -> bool:
        has_failed = bool(self.memory.trouble)
        return bool(self.memory.owed) and (self.may_heal() if has_failed else self.goes_on())

    def end(self, reason: str) -> None:
        """From here on there is no way back but new orders."""
        memory = self.memory
        memory.ended, memory.reason, memory.trouble = self.place.time(), reason, ""
        memory.ends = memory.ends_if_idle = None
        self.place.remember(memory)
        if self.ray and self.ray.node_id:
            try:
                self.place.run("pre_stop", self.goes_on_ending)
            except Failed as failure:
                self.report("end", f"pre_stop failed on {self.orders.node}: {failure}", ok=False)

    def goes_on_ending(self) -> bool:
        return True

    def _failed(self, summary: str) -> None:
        self.memory.trouble = summary
        self.report("restart", summary, ok=False)


# Among the owed hooks, it stands for `on_ready` until the new session is known.
_IF_EMPTY = "if empty"


def is_on_ready(hook: str) -> bool:
    return hook != _IF_EMPTY and not hook.startswith("post_start")


def span(seconds: float) -> str:
    """Such as `30 minutes` or `12 hours`."""
    amount, unit = (seconds / 3600, "hour") if seconds >= 3600 else (seconds / 60, "minute")
    return f"{amount:.4g} {unit}{'' if amount == 1 else 's'}"
