"""A start-up file that hangs, reads input or runs another shell is named, and leaves nothing."""

import asyncio

import pytest

from raycluster_sdk import Cluster, CommandError, CommandTimeoutError, RayClusterError
from tests.support.clusters import eventually

INTERACTIVE_ONLY = "case $- in *i*) ;; *) return ;; esac\n"


async def nothing_left(host):
    await eventually(lambda: not host.processes(), 5)


@pytest.mark.parametrize("hang", ["sleep 1000", "until read -p 'Name? '; do sleep 0.01; done"])
async def test_a_time_out_names_the_file_that_hangs(rack, hang):
    rack[0].path("~/.bashrc").write_text(INTERACTIVE_ONLY + hang)
    async with Cluster(rack.config(workers=())) as cluster:
        with pytest.raises(CommandTimeoutError, match=r"still in ~/\.bashrc"):
            await cluster.run("touch ran", timeout=2)
    await nothing_left(rack[0])
    assert not rack[0].path("~/ran").exists()


async def test_start_up_files_have_a_deadline_of_their_own(rack, clock):
    rack[0].path("~/.profile").write_text("echo Mounting; sleep 1000")
    async with Cluster(rack.config(workers=())) as cluster:
        running = asyncio.create_task(cluster.run("true"))
        await eventually(lambda: "sleep 1000" in rack[0].processes().values())
        await cluster.status()  # Its answer comes after what the file has printed.
        clock.skip(60)
        with pytest.raises(CommandError, match=r"(?s)~/\.profile.*Mounting.*did not finish"):
            await running
    await nothing_left(rack[0])


async def test_an_interactive_shell_that_reads_input_gets_none(rack):
    rack[0].path("~/.bashrc").write_text(INTERACTIVE_ONLY + "read -p 'Update? ' answer")
    async with Cluster(rack.config(workers=())) as cluster:
        assert (await cluster.run("echo $answer.")).stdout == ".\n"


@pytest.mark.parametrize(
    ("bashrc", "cause"),
    [
        (INTERACTIVE_ONLY + "exec sh", "ended bash before the command"),
        (INTERACTIVE_ONLY + "exit 3", "ended bash before the command"),
        ("exec sh", "runs another shell"),
        ("read answer; exec bash --norc", "runs another shell"),
        ("read answer", "reads input"),
        ("read -n 1 answer", "reads input"),
        ("exit", "may have ended it"),
    ],
)
async def test_a_file_that_takes_the_shell_or_its_input(rack, bashrc, cause):
    rack[0].path("~/.bashrc").write_text(bashrc)
    async with Cluster(rack.config(workers=())) as cluster:
        with pytest.raises(RayClusterError, match=rf"(?s)~/\.bashrc.*{cause}") as raised:
            await cluster.run("touch ran", timeout=20)
    assert "\x1e" not in str(raised.value)
    await nothing_left(rack[0])
    assert not rack[0].path("~/ran").exists()


@pytest.mark.parametrize("known", [False, True])
async def test_the_shell_that_sshd_starts_hangs(rack, known):
    async with Cluster(rack.config(workers=())) as cluster:
        if known:
            await cluster.run("true")
        rack[0].path("~/.bashrc").write_text("sleep 1000")
        rack[0].drop_ssh()
        async with asyncio.timeout(6):
            with pytest.raises(TimeoutError, match=r"~/\.bashrc"):
                await cluster.run("true", timeout=2)
        await nothing_left(rack[0])
