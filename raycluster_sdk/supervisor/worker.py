"""A worker's supervisor. It asks the head's before it starts Ray, and follows it to the end."""

from __future__ import annotations

import math

from raycluster_sdk.supervisor.rules import TICK_S, Look, Message, Place, Supervisor, span
from raycluster_sdk.supervisor.stored import Memory, Orders

# The least time that a worker waits for a head that is gone, since that may be rebooting.
_GRACE_S = 600
# How long after `max_s` it leaves the word to the head.
_SLACK_S = 60


class WorkerSupervisor(Supervisor):
    def __init__(self, place: Place, orders: Orders, memory: Memory) -> None:
        super().__init__(place, orders, memory)
        # None if the last call was not answered.
        self.reply: Message | None = None
        self._called = -math.inf
        self._answered = place.now()
        self._events: list[Message] = []
        self._joining = ""

    def act(self) -> None:
        if self.reply and self.reply["look"]:
            self.look()
        self._call_if_due()
        reply, ray = self.reply, self.ray
        if reason := self._reason_to_end():
            if not (reply and reply["ended"]):
                self.report("end", f"ended {self.orders.node}, as {reason}")
            self.end(reason)
            self.wind_up()
        elif ray is None:
            return
        elif ray.node_id and (not reply or reply["session"] in ("", ray.session)):
            if not self.memory.owed:
                self.settle()
            elif self.may_run_hook():
                self.run_hook()
        elif self.may_heal():
            self._join()

    def wind_up(self) -> None:
        self.place.run("finish", self.goes_on_ending)
        self.place.run("release", self.goes_on_ending)
        self._call(has_left=True)
        self.place.run("retire", lambda: True)
        self.is_done = True

    def has_work(self, ray: Look) -> tuple[bool, str]:
        """Ray's work is the head's to see."""
        return False, ""

    def goes_on(self) -> bool:
        self._call_if_due()
        reply = self.reply
        # Without its head, `ray start` would go on trying for a quarter of an hour.
        is_in_vain = reply and (reply["ended"] or self._joining not in ("", reply["session"]))
        return super().goes_on() and not is_in_vain

    def goes_on_ending(self) -> bool:
        self._call_if_due()
        return True

    def report(self, operation: str, summary: str, ok: bool = True) -> Message:
        event = super().report(operation, summary, ok)
        self._events = [*self._events[-9:], event]
        return event

    def _join(self) -> None:
        # The last look and the last reply may both be from before an apply's work.
        self.look()
        self._call()
        reply, ray = self.reply, self.ray
        if not (reply and reply["session"]) or "wait" in reply:
            why = (
                reply.get("wait", "the head's Ray does not run") if reply else "the head is silent"
            )
            self.memory.trouble = f"it waits, as {why}"
            self.postpone()
        elif ray and ray.session != reply["session"]:
            self._joining = reply["session"]
            try:
                self.restart("the head had come back empty" if ray.node_id else "it had stopped")
            finally:
                self._joining = ""

    def _reason_to_end(self) -> str:
        reply, orders, ray = self.reply, self.orders, self.ray
        has_no_ray = ray is not None and not ray.node_id
        if reply:
            is_dropped = has_no_ray and not reply["is_member"]
            return str(reply["ended"]) or "it was no longer a member of the cluster" * is_dropped
        if orders.max_s and self.age_s >= orders.max_s + _SLACK_S:
            return f"it had reached its age of {span(orders.max_s)} (max_hours)"
        if orders.idle_s and has_no_ray:
            # While an apply sets up a new head, there is nobody to answer.
            is_changing = not orders.has_started or "start" in self.place.record().get(
                "pending", ()
            )
            grace = max(orders.idle_s, orders.setup_timeout_s if is_changing else _GRACE_S)
            if self.place.now() >= max(self.quiet_since, self._answered) + grace:
                return f"it had been without its head for {span(grace)} (idle_minutes)"
        return ""

    def _call_if_due(self) -> None:
        pause_s = self.reply["pause_s"] if self.reply else TICK_S
        if self.place.now() >= self._called + pause_s - TICK_S / 2:
            self._call()

    def _call(self, has_left: bool = False) -> None:
        place, ray, now = self.place, self.ray, self.place.now()
        self._called = now
        self.reply = reply = place.call_head(
            {
                "node": self.orders.node,
                "life": place.record().get("life"),
                "session": ray.session if ray else "",
                "may_join": self.orders.restart and not place.is_stopped(),
                "quiet_s": now - self.quiet_since if self.orders.idle_s else 1e9,
                "looked_s": min(now - self.looked, 1e9),
                "has_left": has_left,
                "events": self._events,
            }
        )
        if reply:
            self._answered, self._events = place.now(), []
            if self.orders.max_s and abs(reply["age_s"] - self.age_s) > _SLACK_S / 4:
                self.memory.began = place.time() - reply["age_s"]
