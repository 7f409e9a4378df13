"""A real node as its supervisor sees it, and the program's loop. It runs in its own folder."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from raycluster_sdk.supervisor import stored, wire, work
from raycluster_sdk.supervisor.head import HeadSupervisor
from raycluster_sdk.supervisor.rules import TICK_S, Failed, Look, Message
from raycluster_sdk.supervisor.scripts import Script
from raycluster_sdk.supervisor.worker import WorkerSupervisor

_RECORD, _HISTORY = Path("../../record.json"), Path("../../supervisor.jsonl")
# The step that stops Ray deletes this, which works on a full disk too.
_MEANT_TO_RUN = Path("meant_to_run")
_REPORT = Path("report")
_PROGRAMS = ("raylet", "gcs_server")

# How old a look may get that has left no process to watch.
_BLIND_S = 10
_HTTP_TIMEOUT_S = 15
_MOST_PROBED = 8


class Host:
    """The `Place` of `rules.py`, which has the contracts. `given` is the JSON of the orders."""

    def __init__(self, given: Message) -> None:
        self._given = given
        self._caller = wire.Caller(given["head"], given["ports"], given["key"])
        self._watched: dict[str, bytes] = {}
        self._looked = 0.0
        self._record: Message = {}
        self._remembered = ""
        self._lock: Script | None = None
        self._heartbeat = threading.Event()

    def now(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def look(self) -> Look:
        self._watched, self._looked = {}, self.now()
        said = self._run("look outside", lambda: True)
        try:
            said += self._run("look", lambda: True)
        except Failed:
            if "stopped" not in self._run("inspect", lambda: True):
                raise
        lines = said.split("\n")
        facts = dict(line.partition(" ")[::2] for line in lines)
        commands = {facts[x].encode(errors="surrogateescape") for x in _PROGRAMS if x in facts}
        # A container has process ids of its own, so they are found by their command lines.
        found = {x: _command(x) for x in os.listdir("/proc") if x.isdigit()} if commands else {}
        watched = {pid: command for pid, command in found.items() if command in commands}
        self._watched = watched if set(watched.values()) == commands else {}
        flags = dict(word.partition("=")[::2] for word in facts.get("raylet", "").split("\t"))
        return Look(
            node_id=flags.get("--node_id", ""),
            session=os.path.basename(flags.get("--session_dir", "")),
            gcs="gcs_server" in facts,
            drained="drained" in facts,
            commands="commands" in facts,
            used="".join(line for line in lines if line.startswith("used ")),
        )

    def has_changed(self) -> bool:
        if not self._watched:
            return self.now() > self._looked + _BLIND_S
        return any(_command(pid) != command for pid, command in self._watched.items())

    def record(self) -> Message:
        try:
            written = _RECORD.stat().st_mtime
            if written != self._record.get("written"):
                self._record = {**json.loads(_RECORD.read_bytes())["record"], "written": written}
        except (OSError, ValueError, LookupError, TypeError):
            self._record = {}
        return self._record

    def work(self, lost: str) -> tuple[bool, str]:
        try:
            return work.has_work(self._get, self._given["helper_namespaces"], lost)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise Failed("Ray's dashboard gives no answer, so work cannot be ruled out") from None

    def run(self, procedure: str, is_wanted: Callable[[], bool]) -> None:
        self._run(procedure, is_wanted)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with open("turn", "a") as file:
            # Not every file system has locks.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def is_stopped(self) -> bool:
        return not _MEANT_TO_RUN.exists()

    def mark_stopped(self) -> None:
        _MEANT_TO_RUN.unlink(missing_ok=True)

    def is_locked(self) -> bool:
        pattern = f"/tmp/raycluster-{os.getuid()}-{self._given['lock']}*.lock"
        return self._lock is None and any(map(_is_held, glob.glob(pattern)))

    def lock(self) -> bool:
        if self._lock is not None:
            return True
        script = Script(self._given["procedures"]["lock"][0]["text"])
        while script.status is None and b"\0" not in script.output:
            script.read(1)
        if script.status is not None:
            script.close()
            return False
        released = self._heartbeat = threading.Event()

        def beat() -> None:
            while not released.wait(5):
                script.send(b"\n")

        threading.Thread(target=beat, daemon=True).start()
        self._lock = script
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            self._heartbeat.set()
            self._lock.close()
            self._lock = None

    def call_head(self, message: Message) -> Message | None:
        return self._caller.call(message) if self._given["head"] else None

    def count_awake(self, addresses: list[str]) -> int:
        probed, port = addresses[:_MOST_PROBED], self._given["ports"][0]
        awake = sum(wire.is_awake(address, port) for address in probed)
        return awake and awake * len(addresses) // len(probed)

    def remember(self, memory: stored.Memory) -> None:
        text = stored.dumps(memory)
        if text != self._remembered and _write(_REPORT, text):
            self._remembered = text

    def log(self, event: Message) -> None:
        lines = _HISTORY.read_text(errors="replace").splitlines() if _HISTORY.exists() else []
        _write(
            _HISTORY, "".join(f"{x}\n" for x in [*lines, json.dumps(event)][-stored.KEPT_EVENTS :])
        )

    def _run(self, procedure: str, is_wanted: Callable[[], bool]) -> str:
        """Return the output of its last script."""
        scripts = self._given["procedures"].get(procedure)
        if scripts is None:
            # The user's commands hold secrets, and go when the cluster ends.
            with contextlib.suppress(FileNotFoundError):
                scripts = json.loads(Path("commands.json").read_bytes()).get(procedure)
        return self._run_all(scripts or [], is_wanted)

    def _run_all(self, scripts: list[Message], is_wanted: Callable[[], bool]) -> str:
        said, given = "", self._given
        address = self._caller.own_address or given["address"]
        for each in scripts:
            script = Script(
                each["text"].replace(stored.OWN_ADDRESS, address), each["enter"], each["framed"]
            )
            status = script.wait(each["seconds"], is_wanted)
            said = script.output.decode(errors="surrogateescape")
            instead = next((x for sign, x in each["instead"].items() if sign in said), None)
            if status and instead:
                said = self._run_all(instead, is_wanted)
            elif status != 0 and not each["may_fail"]:
                _write(Path("output"), said)
                how = "was cut short" if status is None else f"ended with status {status}"
                raise Failed(f"{each['purpose']} {how}; see {os.path.abspath('output')}")
        return said

    def _get(self, path: str) -> Any:
        """`http.client` would add a third to this program's memory."""
        token = self._given["token"]
        login = f"Authorization: Bearer {token}\r\n" if token else ""
        with socket.create_connection(tuple(self._given["dashboard"]), _HTTP_TIMEOUT_S) as link:
            link.sendall(f"GET /{path} HTTP/1.0\r\nHost: localhost\r\n{login}\r\n".encode())
            with link.makefile("rb") as stream:
                head, _, body = stream.read().partition(b"\r\n\r\n")
        status = int(head.split()[1])
        if status not in (200, 501):
            raise ValueError(status)
        return json.loads(body) if status == 200 else None


def _command(pid: str) -> bytes:
    """As supervisor_look.sh prints it."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().replace(b"\0", b"\t").replace(b"\n", b"\t")
    except OSError:
        return b""


def _is_held(path: str) -> bool:
    try:
        if os.lstat(path).st_uid == os.getuid():
            with open(path) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _write(path: Path, text: str) -> bool:
    """A full disk must not keep a cluster from ending."""
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        return False
    return True


def _own_ports(given: Message, host: Host) -> list[int]:
    """After a boot we come before Ray, whose ports must stay free."""
    return [x for x in given["ports"] if x not in host.record().get("ports", {}).values()]


def main() -> None:
    text = Path("orders.json").read_text()
    given, orders = json.loads(text), stored.loads(stored.Orders, text)
    try:
        memory = stored.loads(stored.Memory, _REPORT.read_text())
    except (OSError, ValueError):
        memory = stored.Memory()
    kind = HeadSupervisor if orders.is_head else WorkerSupervisor
    host = Host(given)
    supervisor, server = kind(host, orders, memory), None
    is_announced = False
    while not supervisor.is_done:
        # At a boot, the address may come later.
        if isinstance(supervisor, HeadSupervisor) and server is None:
            server = wire.listen(given["address"], _own_ports(given, host))
            if server:
                wire.serve(server, given["key"], supervisor.answer)
        supervisor.tick()
        is_linked = server or getattr(supervisor, "reply", None)
        if is_linked and not is_announced:
            is_announced = _write(Path("linked"), orders.stamp)
        if not supervisor.is_done:
            time.sleep(TICK_S)
