"""Commands on real hosts. These need no Ray."""

import asyncio
import shutil
import tracemalloc

import pytest

from raycluster_sdk import Cluster, CommandError, CommandTimeoutError, UnreachableError
from tests.support.clusters import eventually
from tests.support.needs import require

NASTY = "a b'\"$(touch ~/pwned)`id`\\n\n*!! ~/ é"
BASHRC = """
echo Welcome; echo warning >&2
case $- in *i*) ;; *) return ;; esac
alias kill=false export=false ll='echo aliased'
conda() { CONDA_ENV=$2; }
set -u
"""


def sleepers(host):
    return [line for line in host.processes().values() if line.startswith("sleep 1000")]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "tcsh"])
async def test_an_interactive_login_bash_with_exact_output(rack, shell):
    require(rack[0].run(f"command -v {shell}", check=False), f"needs {shell}")
    rack[0].run(f"sed -i '/^{rack.user}:/s|/bin/bash|/usr/bin/{shell}|' /etc/passwd", "root")
    rack[0].path("~/.bashrc").write_text(BASHRC)
    async with Cluster(rack.config(activate="conda activate ray && echo activated")) as cluster:
        result = await cluster.run("printf $CONDA_ENV; ll >&2; sleep 0 & wait; exit 3", check=False)
        assert (result.exit_code, result.stdout, result.stderr) == (3, "ray", "aliased\n")
        assert (await cluster.run("pwd; cat")).stdout == f"/home/{rack.user}\n"


async def test_text_stays_text_and_off_command_lines(rack):
    async with Cluster(rack.config(env={"A": NASTY, "SECRET": "hunter22"})) as cluster:
        assert (await cluster.run('printf %s "$A$B"', env={"B": NASTY})).stdout == NASTY * 2
        assert (await cluster.run(["printf", "%s|", NASTY, ""])).stdout == f"{NASTY}||"
        assert (await cluster.run(r"printf '\xff\0\036'")).stdout_bytes == b"\xff\0\x1e"
        assert "hunter22" not in (await cluster.run("cat /proc/[0-9]*/cmdline || :")).stdout
        with pytest.raises(CommandError) as raised:
            await cluster.run("echo is $SECRET; false")
    assert raised.value.output == "is <hidden>\n"
    assert not rack[0].path("~/pwned").exists()


@pytest.mark.parametrize(
    ("command", "status"),
    [("kill -9 $BASHPID", 137), ("exec true", 0), ("if", 2), ("nope", 127), ("exit 199", 199)],
)
async def test_exit_status(rack, command, status):
    async with Cluster(rack.config()) as cluster:
        assert (await cluster.run(command, check=False)).exit_code == status


async def test_a_failing_activate_is_named(rack):
    async with Cluster(rack.config(activate="source ~/venv/activate")) as cluster:
        with pytest.raises(CommandError, match=r"activate failed .*\n.*No such file") as raised:
            await cluster.run("true", check=False)
    assert "job control" not in str(raised.value)


@pytest.mark.parametrize("deaf", ["trap '' TERM; sleep 1000", "(trap '' TERM; sleep 1000) & wait"])
async def test_cancelling_or_a_time_out_kills_the_whole_tree(rack, deaf):
    tree = f"(env -i sleep 1000 &); setsid sleep 1000 & echo started; {deaf}"
    async with Cluster(rack.config()) as cluster:
        task = asyncio.create_task(cluster.run(tree))
        await eventually(lambda: len(sleepers(rack[0])) == 3)
        task.cancel()
        await asyncio.wait([task])
        assert sleepers(rack[0]) == []
        with pytest.raises(CommandTimeoutError, match="started"):
            await cluster.run(tree, timeout=2)
        assert sleepers(rack[0]) == []
    await eventually(lambda: not rack[0].processes())


async def test_a_command_that_is_cut_off_does_not_go_on_to_its_next_part(rack):
    many = "for n in {1..200}; do (sleep 1000 || : >~/went-on) & done; wait"
    async with Cluster(rack.config()) as cluster:
        task = asyncio.create_task(cluster.run(many))
        await eventually(lambda: len(sleepers(rack[0])) == 200)
        task.cancel()
        await asyncio.wait([task])
    assert sleepers(rack[0]) == []
    assert not rack[0].path("~/went-on").exists()


async def test_what_a_command_leaves_in_the_background_lives_on(rack):
    async with Cluster(rack.config()) as cluster:
        await cluster.run("(until [ -e go ]; do echo tick; sleep 0.05; done; echo; touch done) &")
    await asyncio.sleep(0.3)
    rack[0].run("touch go")
    await eventually(rack[0].path("~/done").exists)
    await eventually(lambda: not rack[0].processes())


async def test_output_is_streamed_in_bounded_memory(rack):
    sizes = []
    async with Cluster(rack.config()) as cluster:
        await cluster.run("true")
        tracemalloc.start()
        try:
            result = await cluster.run(
                "yes | head -c 200000000; echo end",
                max_output=6,
                on_output=lambda node, stream, text: sizes.append(len(text)),
            )
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (result.stdout_tail, result.truncated, sum(sizes)) == ("y\nend\n", True, 200_000_004)
    assert peak < 50_000_000


async def test_a_cut_connection_is_not_success(rack):
    async with Cluster(rack.config()) as cluster:
        task = asyncio.create_task(cluster.run("sleep 1000", check=False))
        await eventually(lambda: sleepers(rack[0]))
        rack[0].drop_ssh()
        with pytest.raises(UnreachableError):
            await task
        await eventually(lambda: not sleepers(rack[0]))
        assert (await cluster.run("echo back")).stdout == "back\n"


@pytest.mark.parametrize("way_in", ["external_head_ip", "ssh_proxy_command"])
async def test_workers_that_only_the_head_can_reach(rack, way_in):
    head, worker = rack[0], rack[1]
    worker.configure_sshd(f"AllowUsers *@{head.ip}")
    keys = {"provider": {"external_head_ip": head.ipv6}}
    if way_in == "ssh_proxy_command":
        require(shutil.which("nc"), "needs netcat")
        keys = {"auth": {"ssh_proxy_command": f"nc {head.ip} 22"}}
    async with Cluster(rack.config(0, (1,), **keys)) as cluster:
        result = await cluster.run("echo $(hostname) $RAY_HEAD_IP", worker.ip)
    assert result.stdout == f"{worker.name} {head.ip}\n"
