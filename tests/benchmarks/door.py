"""The same requests through the front door and straight to Serve's proxy, on the head's host."""

import json
import shlex

from raycluster_sdk import Cluster
from tests.support.rack import Rack

_APP = """
from ray import serve

@serve.deployment(max_ongoing_requests=64)
class Hello:
    async def __call__(self):
        return "hello"

app = Hello.bind()
"""
# The two take turns often, so that whatever else loads the machine slows both alike.
_CLIENT = """
import asyncio, json, statistics, sys, time

async def ask(link):
    began = time.perf_counter()
    link[1].write(b"GET / HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
    head = await link[0].readuntil(b"\\r\\n\\r\\n")
    assert head.startswith(b"HTTP/1.1 200"), head
    await link[0].readuntil(b"0\\r\\n\\r\\n" if b"chunked" in head else b"hello")
    return time.perf_counter() - began

async def burst(links):
    async def repeat(link):
        for _ in range(12):
            await ask(link)
    began = time.perf_counter()
    await asyncio.gather(*map(repeat, links))
    return 12 * len(links) / (time.perf_counter() - began)

async def main(ports):
    links = [[await asyncio.open_connection("127.0.0.1", x) for _ in range(16)] for x in ports]
    times, rates = ([], []), ([], [])
    for turn in range(2000):
        times[turn % 2].append(await ask(links[turn % 2][0]))
    for turn in range(80):
        side = (turn + turn // 2) % 2
        rates[side].append(await burst(links[side]))
    print(json.dumps([[statistics.median(x) for x in each] for each in (times, rates)]))

asyncio.run(main(sys.argv[1:]))
"""


async def measure(figures, _folder):
    application = {"import_path": "hello:app", "logging_config": {"enable_access_log": False}}
    with Rack(1) as rack:
        config = rack.config(
            workers=(),
            env={"PYTHONPATH": "/tmp/app"},
            file_mounts={"/tmp/app": {"files": {"hello.py": _APP}}},
            serve={"config": {"applications": [application]}},
        )
        async with Cluster(config) as cluster:
            (action,) = (await cluster.up()).plan.actions
        command = f"python -c {shlex.quote(_CLIENT)} 8000 {action.ports['serve']}"
        for _ in range(figures.runs):
            (slow, quick), (fewer, more) = json.loads(rack[0].run(command))
            figures.add("door", added=slow - quick, lost=100 * (1 - fewer / more))
            figures.add("door alone", median=quick, rate=more)
