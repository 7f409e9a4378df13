"""Short ways to call a runner."""

import asyncio

from raycluster_sdk.runners.streams import Buffer, chunks


async def execute(runner, *argv, stdin=b""):
    out, err = Buffer(), Buffer()
    source = chunks(stdin) if isinstance(stdin, bytes) else stdin
    status = await runner.execute(argv, source, out, err)
    return status, bytes(out.data), bytes(err.data)


async def sh(runner, script):
    status, out, err = await execute(runner, "sh", "-c", script)
    assert status == 0, err
    return out.decode().strip()


async def endless():
    """Input that stays open and silent."""
    await asyncio.Event().wait()
    yield b""


async def started(runner, script, stdin=None):
    """Start a script and wait for its first line. Return the call's task and that line."""
    first = asyncio.get_running_loop().create_future()

    async def sink(chunk):
        if not first.done():
            first.set_result(chunk.decode().strip())

    call = runner.execute(["sh", "-c", script], stdin or endless(), sink, Buffer())
    task = asyncio.create_task(call)
    await asyncio.wait([task, first], return_when=asyncio.FIRST_COMPLETED)
    assert first.done(), task.result()
    return task, first.result()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def logins(host):
    return host.sshd_log().count("Accepted ")
