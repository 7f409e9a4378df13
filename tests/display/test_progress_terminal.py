"""Progress on a pseudo-terminal, read back as the screen that it makes."""

import asyncio
import contextlib
import os
import re
import select
import sys
import termios
import threading

import pytest

from raycluster_sdk import ActionKind, ApplyError, Cluster, FakeProvider, Step, events
from raycluster_sdk.display.progress import progress_listener
from tests.display.samples import config, started, untimed, workers

HEIGHT, WIDTH = 24, 100
_TOKEN = re.compile(r"\x1b\[([\d;]*)([AJm])|(.)", re.DOTALL)


class Terminal:
    """Knows the few sequences that the display may send, and fails at any other."""

    def __init__(self, master, stream):
        self.stream = stream
        self._master = master
        self._received = b""
        self._lock = threading.Lock()

    def receive(self):
        with self._lock:
            while select.select([self._master], [], [], 0)[0]:
                self._received += os.read(self._master, 65536)

    @contextlib.contextmanager
    def attached(self):
        with contextlib.redirect_stdout(self.stream), contextlib.redirect_stderr(self.stream):
            yield
            assert sys.stdout is self.stream and sys.stderr is self.stream

    def screen(self):
        self.receive()
        lines, row, column = [""], 0, 0
        whole = re.sub(r"\x1b(\[[\d;]*)?\Z", "", self._received.decode(errors="ignore"))
        for count, command, char in _TOKEN.findall(whole):
            if command == "A":
                assert int(count) < HEIGHT
                row -= int(count)
            elif command == "J":
                lines[row:] = [lines[row][:column]]
            elif char == "\r":
                column = 0
            elif char == "\n":
                row += 1
                lines += [""] * (row + 1 - len(lines))
            elif char:
                assert char.isprintable()
                lines[row] = lines[row][:column] + char + lines[row][column + 1 :]
                column += 1
        return [re.sub(r"(?<=\S) +", " ", untimed(line)).rstrip() for line in lines if line]

    async def shows(self, text):
        async with asyncio.timeout(30):
            while not any(text in line for line in self.screen()):
                await asyncio.sleep(0.02)
        return self.screen()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    # Without colours, a bar shows only the part that is done.
    monkeypatch.setenv("NO_COLOR", "1")
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (HEIGHT, WIDTH))
    over = threading.Event()

    def read():
        while not over.wait(0.002):
            terminal.receive()

    with open(slave, "w", encoding="utf-8", buffering=1) as stream:
        terminal, reader = Terminal(master, stream), threading.Thread(target=read)
        reader.start()
        yield terminal
        over.set()
        reader.join()
    os.close(master)


async def test_each_node_shows_its_step_bytes_and_output(terminal):
    with terminal.attached():
        threads = threading.active_count()
        listen = progress_listener()
        listen(started("a", "b", "[/c]"))
        listen(events.StepStarted("demo", "a", Step.PULL))
        listen(events.Progress("demo", "a", Step.PULL, 400_000_000, 800_000_000))
        listen(events.StepStarted("demo", "b", Step.START))
        listen(events.Output("demo", "b", Step.START, "[red]:cat:\x1b[2J"))
        listen(events.Notice("demo", "b", "slow\x07 " + "x" * 200))
        assert await terminal.shows("slow") == [
            "demo: 0 of 3 nodes done, T",
            "  + create a ━━━━ T pull 400 MB of 800 MB",
            r"  + create b T start [red]:cat:\x1b[2J",
            "  + create [/c] waiting",
            r"  b: slow\x07 " + "x" * 85,
        ]
        assert threading.active_count() == threads
        listen(events.ApplyFinished("demo", "head", False))


async def test_500_nodes_fit_and_failures_come_first(terminal):
    with terminal.attached():
        listen = progress_listener()
        listen(started(*workers(500)))
        for name in workers(500)[100:200]:
            listen(events.StepStarted("demo", name, Step.PULL))
        listen(events.ActionFailed("demo", "worker-499", ActionKind.CREATE, "no space"))
        screen = await terminal.shows("89 at pull, 399 waiting")
        listen(events.ApplyFinished("demo", "head", False))
    assert len(screen) == 14
    assert "worker-100" in screen[1]
    assert screen[-2].endswith("failed no space")


async def test_clusters_share_the_screen_with_what_the_program_prints(terminal):
    with terminal.attached():
        first, second = progress_listener(), progress_listener()
        first(started("a", cluster="one"))
        second(started("b", cluster="two"))
        assert len(await terminal.shows("create b")) == 4
        print("mine [/x]\nand", end="", flush=True)
        await asyncio.sleep(0.3)
        print(" more", file=sys.stderr)
        first(events.ActionFinished("one", "a", ActionKind.CREATE))
        first(events.ApplyFinished("one", "head", True))
        second(events.StepStarted("two", "b", Step.PULL))
        await terminal.shows("pull")
        second(events.ApplyFinished("two", "head", False))
    assert await terminal.shows("unfinished") == [
        "mine [/x]",
        "and more",
        "one: finished in T, 1 of 1 node done",
        "  + create a ━━━━━━━━━━━━━━━━ done",
        "two: stopped after T, 0 of 1 node done",
        "  + create b T unfinished",
    ]


async def test_lines_that_bypass_the_wrapped_streams_stay(terminal):
    with terminal.attached():
        listen = progress_listener()
        listen(started("a"))
        await terminal.shows("waiting")
        print("from a log handler", file=terminal.stream)
        listen(events.ApplyFinished("demo", "head", False))
    assert (await terminal.shows("unfinished"))[0] == "from a log handler"


async def test_clusters_on_the_loops_of_several_threads(terminal):
    async def up(name):
        fake = FakeProvider()
        fake.delay(step="start", seconds=0.3)
        async with Cluster(config(0, name), provider=fake, progress=True) as cluster:
            await cluster.up()

    with terminal.attached():
        await asyncio.gather(*(asyncio.to_thread(asyncio.run, up(name)) for name in "abc"))
        print("over")
    assert sorted(await terminal.shows("over")) == [
        *["  + create head ━━━━━━━━━━━━━━━━ T done"] * 3,
        *(f"{name}: finished in T, 1 of 1 node done" for name in "abc"),
        "over",
    ]


async def test_a_cancelled_or_failed_apply_gives_the_terminal_back(terminal):
    fake = FakeProvider()
    fake.delay(step="start", seconds=600, times=1)
    with terminal.attached():
        async with Cluster(config(0), provider=fake, progress=True) as cluster:
            task = asyncio.create_task(cluster.up())
            await terminal.shows("start")
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert sys.stderr is terminal.stream
            fake.fail(step="start")
            with pytest.raises(ApplyError):
                await cluster.up()
    screen = await terminal.shows("injected")
    assert screen[:3] == [
        "demo: stopped after T, 0 of 1 node done",
        "  + create head T unfinished",
        "demo: stopped after T, 0 of 1 node done, 1 failed",
    ]
    assert screen[3].endswith("failed")
    assert screen[4:] == ["  head: start failed with exit status 1: (fake) | injected failure"]


async def test_a_paused_terminal_holds_up_no_apply(terminal):
    fake = FakeProvider()
    fake.delay(step="start", seconds=0.3)
    termios.tcflow(terminal.stream, termios.TCOOFF)
    with terminal.attached():
        async with Cluster(config(), provider=fake, progress=True) as cluster:
            assert (await cluster.up()).succeeded == ("head", "worker-0")


@pytest.mark.parametrize("lack", ["rich", "a capable terminal"])
async def test_plain_lines_stand_in(lack, terminal, monkeypatch):
    if lack == "rich":
        monkeypatch.delitem(sys.modules, "raycluster_sdk.display.progress_terminal", raising=False)
        monkeypatch.setitem(sys.modules, "rich.console", None)
    else:
        monkeypatch.setenv("TERM", "dumb")
    with terminal.attached():
        async with Cluster(config(0), progress=True) as cluster:
            await cluster.up()
    assert (await terminal.shows("finished"))[:2] == ["[demo] 1 to create", "[demo] head: start"]
