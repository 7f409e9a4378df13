"""A Serve application that notes each request it runs, and a mixed load that none may fail."""

import asyncio
import collections
import contextlib
import itertools
import time
from pathlib import Path

import aiohttp

_APP = """
import asyncio, time
import ray
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from ray import serve

api = FastAPI()

@serve.deployment
@serve.ingress(api)
class Model:
    def __init__(self, ledger):
        self.ledger = ledger
        self.who = {{"version": {version!r}, "ray": ray.__version__}}
        {start}

    @api.get("/")
    async def get(self):
        return self.who

    @api.post("/run/{{id}}")
    async def post(self, id: str):
        with open(self.ledger, "a") as file:
            file.write(id + "\\n")
        await asyncio.sleep(0.02)
        return self.who | {{"id": id}}

    @api.get("/stream/{{lines}}")
    async def stream(self, lines: int):
        async def count():
            for line in range(lines):
                yield f"{{line}}\\n"
                await asyncio.sleep(0.5)
        return StreamingResponse(count())

    @api.websocket("/echo")
    async def echo(self, socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

def app(args):
    return Model.bind(args["ledger"])
"""


def write_app(folder, version, start="pass"):
    """Put `model.py` in a folder. `start` is a line that each replica runs as it starts."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "model.py").write_text(_APP.format(version=version, start=start))


def serving(folder, ledger, replicas=2, **deployment):
    """Config keys that mount the folder and serve it. All replicas write to the file `ledger`."""
    application = {
        "name": "model",
        "import_path": "model:app",
        "args": {"ledger": ledger},
        "deployments": [{"name": "Model", "num_replicas": replicas, **deployment}],
    }
    return {
        "file_mounts": {"/tmp/app": {"source": str(folder), "on_change": "sync"}},
        "env": {"PYTHONPATH": "/tmp/app"},
        "serve": {"config": {"applications": [application]}, "host": "0.0.0.0"},
    }


class Load:
    """What the requests came to. `answers` has each one's time, code version and Ray version."""

    def __init__(self):
        self.answers, self.failures, self.posted = [], [], []
        self.streams = self.connections = 0
        self.slowest = 0.0

    def __str__(self):
        return (
            f"{len(self.answers)} answers ({len(self.posted)} POSTs), {self.streams} streams,"
            f" {self.connections} kept connections, {len(self.failures)} failures,"
            f" slowest {self.slowest:.1f} s"
        )

    @property
    def versions(self):
        return {(version, ray) for _, version, ray in self.answers}

    def check(self, ledger):
        """`ledger` is the replicas' file, as the test sees it."""
        assert not self.failures, f"{self}: {self.failures[:10]}"
        assert self.posted
        assert self.streams
        ran = collections.Counter(Path(ledger).read_text().split())
        assert {each: ran[each] for each in self.posted if ran[each] != 1} == {}


@contextlib.asynccontextmanager
async def under_load(url, *, stream_s=30, patience_s=90, pause_s=0.2):
    """Send POSTs with ids on new and on kept connections, GETs, and one long stream after another.

    Nothing is tried twice. Leaving the block waits for the open requests, and yields no sooner than
    the first answer.
    """
    load, ending, ids = Load(), asyncio.Event(), itertools.count(time.time_ns())

    async def ask(session, method, path):
        began = time.monotonic()
        async with session.request(method, url + path, raise_for_status=True) as reply:
            answer = await reply.json()
        load.slowest = max(load.slowest, time.monotonic() - began)
        load.answers.append((time.monotonic(), answer["version"], answer["ray"]))
        return answer

    async def post(session):
        load.posted.append(request_id := str(next(ids)))
        assert (await ask(session, "POST", f"/run/{request_id}"))["id"] == request_id

    async def get(session):
        await ask(session, "GET", "/")

    async def stream(session):
        lines = round(stream_s * 2)
        async with session.get(f"{url}/stream/{lines}", raise_for_status=True) as reply:
            got = [int(line) async for line in reply.content]
        assert got == list(range(lines)), f"the stream ended after {len(got)} of {lines} lines"
        load.streams += 1

    async def count_connection(*_):
        load.connections += 1

    async def repeat(send, *, keep):
        trace = aiohttp.TraceConfig()
        trace.on_connection_create_end.append(count_connection)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=not keep),
            timeout=aiohttp.ClientTimeout(sock_connect=patience_s, sock_read=patience_s),
            trace_configs=[trace] * keep,
        ) as session:
            while not ending.is_set():
                try:
                    await send(session)
                except (aiohttp.ClientError, TimeoutError, AssertionError) as error:
                    load.failures.append(f"{time.strftime('%X')} {send.__name__}: {error!r:.200}")
                await asyncio.sleep(pause_s)

    # aiohttp would repeat a GET whose kept connection broke, so those go on new ones.
    clients = ((post, True), (post, True), (post, False), (get, False), (stream, False))
    tasks = [asyncio.create_task(repeat(send, keep=keep)) for send, keep in clients]
    try:
        while not (load.answers or load.failures):
            await asyncio.sleep(0.05)
        yield load
        ending.set()
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
