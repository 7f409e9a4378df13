"""Sharing, spilling over, losing and remaking SSH connections."""

import asyncio
import subprocess
import sys

import pytest

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.ssh.channel import CommandChannel
from raycluster_sdk.runners.streams import Buffer, chunks
from tests.runners.calls import endless, eventually, execute, logins, sh, started


def connections(host):
    return len(host.run("ss -Htn state established '( sport = :22 )'").splitlines())


async def test_one_login_is_one_runner_and_one_connection(rack, connect, tune):
    tune("ssh.host._SESSION_WAIT_S", 60)
    assert connect() is connect()
    assert connect() is not connect(host_key_policy="off")
    assert logins(rack[0]) == 0
    said = await asyncio.gather(*(sh(connect(), f"echo {n}") for n in range(100)))
    assert said == [str(n) for n in range(100)]
    assert logins(rack[0]) == 1


@pytest.mark.parametrize(("limit", "commands"), [(10, 25), (2, 7), (1, 4)])
async def test_more_commands_than_max_sessions_all_run_at_once(rack, connect, limit, commands):
    rack[0].configure_sshd(f"MaxSessions {limit}")
    meet = f"touch $$; until [ $(ls | wc -l) = {commands} ]; do sleep 0.1; done; echo met"
    assert (
        await asyncio.gather(*(sh(connect(), meet) for _ in range(commands))) == ["met"] * commands
    )
    assert await asyncio.gather(*(sh(connect(), "echo x") for _ in range(40))) == ["x"] * 40


async def test_abandoned_commands_do_not_use_up_the_host_and_spares_close(rack, connect, clock):
    for _ in range(12):
        task, _ = await started(connect(), "echo up; exec sleep 600")
        await cancel(task)
    assert await sh(connect(), "pgrep -c sleep") == "12"
    clock.skip(30)
    await eventually(lambda: connections(rack[0]) == 1)


async def test_a_server_without_sessions_is_named(rack, connect):
    rack[0].configure_sshd("MaxSessions 0")
    with pytest.raises(UnreachableError, match="MaxSessions"):
        await sh(connect(), "true")


async def test_a_login_shell_that_hangs_is_named_and_ended(rack, connect, clock):
    bashrc = rack[0].path("~/.bashrc")
    bashrc.write_text("printf 'no newline: raycluster-'")
    assert await sh(connect(), "echo in") == "no newline: raycluster-in"
    bashrc.write_text("printf bye-ray; exit 3")
    assert await execute(connect(), "true") == (3, b"bye-ray", b"")
    bashrc.write_text("echo waiting; sleep 600")
    task, _ = await started(connect(), "true")
    clock.skip(2)
    await cancel(task)
    task, _ = await started(connect(connect_timeout_s=25), "true")
    clock.skip(25)
    with pytest.raises(UnreachableError, match=r"start-up files in 25 s; ~/\.bashrc"):
        await task
    await eventually(lambda: not rack[0].processes())


async def test_output_like_the_mark_survives_a_close_without_eof(rack, connect, monkeypatch):
    monkeypatch.setattr(CommandChannel, "eof_received", lambda self: True)
    rack[0].path("~/.bashrc").write_text("printf bye-ray; exit 3")
    assert await execute(connect(), "true") == (3, b"bye-ray", b"")


async def test_a_dropped_connection_is_an_error_and_the_next_call_reconnects(rack, connect):
    task, _ = await started(connect(), "echo up; cat")
    rack[0].drop_ssh()
    with pytest.raises(UnreachableError, match=f"{rack[0].ip}: the SSH connection was lost"):
        await task
    assert await sh(connect(), "echo back") == "back"


async def test_output_lost_with_the_link_is_no_success(rack, connect):
    go = asyncio.Event()

    async def sink(_):
        await go.wait()

    argv = ["sh", "-c", "head -c 2000000 /dev/zero; touch done"]
    task = asyncio.create_task(connect().execute(argv, chunks(), sink, Buffer()))
    await sh(connect(), "until [ -e done ]; do sleep 0.05; done; sleep 0.1")
    rack[0].drop_ssh()
    await sh(connect(), "true")
    go.set()
    with pytest.raises(UnreachableError):
        await task


async def test_a_silent_link_is_noticed(rack, connect, clock):
    task, _ = await started(connect(), "echo up; cat")
    rack[0].cut()
    for call in (sh(connect(), "true"), task):
        with pytest.raises(UnreachableError, match="stopped answering"):
            await clock.hurry(call)
    rack[0].mend()
    assert await sh(connect(), "echo back") == "back"


async def test_a_reboot_that_went_unnoticed_costs_no_error(rack, connect):
    await connect().open()
    rack[0].cut()
    rack[0].reboot()
    rack[0].mend()
    assert await sh(connect(), "echo x >>count; cat count") == "x"


async def test_a_fresh_login_has_new_groups_and_spares_calls_in_flight(rack, connect):
    runner = connect()
    task, _ = await started(runner, "echo up; until [ -e stop ]; do sleep 0.05; done")
    rack[0].run(f"usermod -aG video {rack.user}", "root")
    assert "video" not in await sh(runner, "id -Gn")
    await runner.open(fresh=True)
    assert "video" in await sh(runner, "id -Gn; touch stop")
    assert await task == 0
    await eventually(lambda: connections(rack[0]) == 1)


async def test_calls_cancelled_while_they_start_give_their_sessions_back(rack, connect, tune):
    tune("ssh.host._SESSION_WAIT_S", 60)
    await connect().open()
    for turns in range(30):
        task = asyncio.create_task(execute(connect(), "cat", stdin=endless()))
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel(task)
    meet = "touch $$; until [ $(ls | wc -l) = 8 ]; do sleep 0.05; done"
    await asyncio.gather(*(sh(connect(), meet) for _ in range(8)))
    assert logins(rack[0]) == 1
    await eventually(lambda: not rack[0].processes())


async def test_closing_ends_every_call_and_can_be_repeated(rack, connect, pool, tune):
    tune("ssh.host._SESSION_WAIT_S", 60)
    calls = [(await started(connect(), "echo up; cat"))[0] for _ in range(8)]
    rack[1].cut()
    calls += [asyncio.create_task(execute(connect(host), "true")) for host in (0, 1)]
    await asyncio.sleep(0.1)
    await pool.close()
    await pool.close()
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, UnreachableError)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await eventually(lambda: connections(rack[0]) == 0)
    assert await sh(connect(), "echo again") == "again"


async def test_one_callers_cancellation_does_not_fail_another(connect):
    first, second = (asyncio.create_task(sh(connect(), "echo ok")) for _ in range(2))
    await asyncio.sleep(0.005)
    await cancel(first)
    assert await second == "ok"


def test_asyncssh_is_imported_on_first_use_and_silently(rack):
    program = f"""
import asyncio, sys, warnings
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.runners.ssh.pool import SshPool

pool = SshPool()
login = Login(name="a", address={rack[0].ip!r}, user={rack.user!r}, key={rack.key!r})
runner = pool.runner(login, AuthConfig())
print("asyncssh" in sys.modules)
filters = list(warnings.filters)

async def main():
    await asyncio.gather(runner.open(), runner.open())
    await pool.close()

asyncio.run(main())
asyncio.run(main())
print("asyncssh" in sys.modules, filters == warnings.filters)
"""
    done = subprocess.run(
        [sys.executable, "-Werror", "-c", program], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("False\nTrue True\n", "")
