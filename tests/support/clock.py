"""Clocks for an event loop, from which `concurrency.now`, `Ticks` and `deadline` take the time."""

import asyncio
import time

# As on a real clock, no two readings are equal.
_READING_S = 1e-6


class Clock:
    """Real time, with jumps. For tests whose peers are real processes."""

    def __init__(self, loop):
        self._ahead = 0.0
        loop.time = self.time

    def time(self):
        return time.monotonic() + self._ahead

    def skip(self, seconds):
        self._ahead += seconds

    async def hurry(self, call):
        """Await a call that can only time out, with the clock running fifty times as fast."""
        task = asyncio.ensure_future(call)
        while not (await asyncio.wait([task], timeout=0.01))[0]:
            self.skip(0.5)
        return task.result()


class VirtualClock:
    """Jumps to the loop's next timer whenever the loop has nothing else to do.

    It stands still while `asyncio.to_thread` works, and a socket that is ready goes first. It does
    not wait for other processes. With `inline`, such work runs at once and without a thread, so
    that the order of events is the same in every run.
    """

    def __init__(self, loop, start=None, inline=False):
        self._now = self._start = time.monotonic() if start is None else start
        self._loop, self._working = loop, set()
        self._real_select, self._real_submit = loop._selector.select, loop.run_in_executor
        loop.time, loop._selector.select = self.time, self._select
        loop.run_in_executor = self._call if inline else self._submit

    @property
    def elapsed(self):
        return self._now - self._start

    def time(self):
        self._now += _READING_S
        return self._now

    def skip(self, seconds):
        self._now += seconds

    def _select(self, timeout):
        if timeout is None or (timeout and self._working):
            return self._real_select(None)
        ready = self._real_select(0)
        if not ready:
            self._now += timeout
        return ready

    def _submit(self, executor, function, *args):
        future = self._real_submit(executor, function, *args)
        self._working.add(future)
        future.add_done_callback(self._working.discard)
        return future

    def _call(self, executor, function, *args):
        future = self._loop.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def simulate(main):
    """`asyncio.run` in virtual time that begins at 0, and repeats exactly."""
    with asyncio.Runner() as runner:
        VirtualClock(runner.get_loop(), start=0.0, inline=True)
        return runner.run(main)
