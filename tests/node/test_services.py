"""The mechanism that runs a process beside Ray, on a real host."""

import contextlib

import attrs
import pytest

from raycluster_sdk import CommandError
from raycluster_sdk.model.service import Launcher
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node import services
from raycluster_sdk.node.connections import Connections
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.processes import stop_ray
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import eventually

ECHO = services.Program(
    run="trap 'cat words >report' HUP; cat words >report; while :; do sleep 0.05; done",
    files={"words": "one"},
    verify="! grep bad words",
    reload='kill -HUP "$pid"',
    check="cmp words report",
    patience_s=3,
)


@pytest.fixture
async def shell(rack):
    layout = Layout(rack.config(workers=()))
    async with contextlib.AsyncExitStack() as stack:
        connections = Connections()
        stack.push_async_callback(connections.close)
        yield connections.place(Node(layout.spec(layout.head), NodeState(), Head())).host


async def seen(shell):
    return (await read_facts(shell, with_files=False)).services


def pid(host):
    return host.run("cat ~/.local/state/raycluster_sdk/*/*/services/echo/pid").strip()


async def test_a_service_is_reloaded_kept_alive_and_removed(rack, shell):
    host = rack[0]
    await services.install(shell, "echo", ECHO, Launcher.PROCESS)
    first = pid(host)
    await stop_ray(shell, graceful=False)
    await services.install(
        shell, "echo", attrs.evolve(ECHO, files={"words": "2"}), Launcher.PROCESS
    )
    with pytest.raises(CommandError, match="bad"):
        bad = attrs.evolve(ECHO, files={"words": "bad"})
        await services.install(shell, "echo", bad, Launcher.PROCESS)
    state = (await seen(shell))["echo"]
    assert (state.running, state.report, pid(host)) == (True, "2", first)

    host.run(f"kill -KILL {first}")
    await eventually(lambda: pid(host) != first, 5)
    assert (await seen(shell))["echo"].report == "2"
    await services.remove(shell, "echo")
    assert not await seen(shell)
    assert not host.processes()


async def test_a_service_that_never_works_says_why(shell):
    broken = services.Program(run="echo no such port; exit 1", check="false", patience_s=0)
    with pytest.raises(CommandError, match="no such port"):
        await services.install(shell, "echo", broken, Launcher.PROCESS)


async def test_cron_starts_it_at_boot_and_the_users_own_lines_stay(rack, shell):
    host, home = rack[0], "/home/it's 100% $odd"
    host.run(f'mv /home/ops "{home.replace("$", chr(92) + "$")}"', "root")
    host.path("/etc/passwd").write_text(
        host.path("/etc/passwd").read_text().replace("/home/ops", home)
    )
    host.install_cron()
    theirs = "# mine\n0 0 1 1 * echo 100\\% >/dev/null\n"
    host.run(f"printf %s '{theirs}' | crontab -")
    await services.install(shell, "echo", ECHO, Launcher.CRON)
    await services.install(shell, "echo", attrs.evolve(ECHO, reload=""), Launcher.CRON)
    assert host.run("crontab -l").count("raycluster-echo") == 2

    host.reboot()
    await eventually(lambda: "bash --norc run" in host.processes().values(), 10)
    await shell.runner.open(fresh=True)
    await services.remove(shell, "echo")
    assert host.run("crontab -l") == theirs
    await eventually(lambda: not host.processes(), 5)
