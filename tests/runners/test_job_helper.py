"""A Slurm job's helper, with a plain process in the place of `srun`.

Jobs outlive upgrades, so the job also runs each stored version of the program.
"""

import ast
import asyncio
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from raycluster_sdk import UnreachableError
from raycluster_sdk.extending import ProcessRunner
from raycluster_sdk.providers.slurm.runner import JobRunner
from raycluster_sdk.runners.helper import program
from raycluster_sdk.runners.streams import Buffer, chunks
from raycluster_sdk.testing import check_runner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets")
STORED = sorted(Path(__file__).parents[1].glob("formats/helper_*/program.txt"))


@pytest.fixture(params=[Path(program.__file__), *STORED], ids=lambda path: path.parent.name)
async def job(request):
    name, python = secrets.token_hex(8), [sys.executable, "-I"]
    srun = ["bash", "-c", 'echo a prolog; exec "$@"', "srun"]
    bridge = [*srun, *python, program.__file__, "bridge", name]
    runner = JobRunner("node", lambda *streams: ProcessRunner().execute(bridge, *streams))
    with subprocess.Popen([*python, request.param, "serve", name]) as process:
        try:
            yield runner, process
        finally:
            await runner.close()
            process.kill()


async def test_the_runner_passes_the_kit(job):
    (await check_runner(job[0])).raise_for_failures()


async def test_a_slow_reader_holds_up_no_other_command(job):
    runner, data, seen, go = job[0], os.urandom(5_000_000), Buffer(), asyncio.Event()

    async def slowly(chunk):
        await go.wait()
        await seen(chunk)

    copying = asyncio.create_task(runner.execute(["cat"], chunks(data), slowly, Buffer()))
    for _ in range(3):
        assert await runner.execute(["true"], chunks(), Buffer(), Buffer()) == 0
    go.set()
    assert (await copying, seen.data) == (0, data)


async def test_the_end_of_the_job_fails_the_commands_in_flight(job):
    runner, process = job

    async def kill(_):
        process.kill()

    with pytest.raises(UnreachableError, match="srun ended"):
        await runner.execute(["sh", "-c", "echo begun; sleep 2"], chunks(), kill, Buffer())


def test_the_helper_is_written_for_old_pythons():
    assert ast.parse(Path(program.__file__).read_text(), feature_version=(3, 6)).body
    assert STORED
