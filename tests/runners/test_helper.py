"""The helper on top of a runner: how it starts, what it saves, and how it ends."""

import asyncio
import subprocess
import sys

import pytest

from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.helper.runner import HelperRunner, for_bulk
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.script import run_script
from raycluster_sdk.testing import check_runner
from tests.runners.calls import eventually, logins, sh, started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the helper needs Linux")


class Wire(ProcessRunner):
    """A link that can stop carrying input, or break as the next answer is on its way."""

    def __init__(self):
        super().__init__()
        self.starts, self.sends_left, self.breaks_when = 0, None, None

    async def execute(self, argv, stdin, stdout, stderr):
        self.starts += 1

        async def source():
            async for chunk in stdin:
                if self.sends_left != 0:
                    self.sends_left = self.sends_left and self.sends_left - 1
                    yield chunk

        async def sink(chunk):
            condition, self.breaks_when = self.breaks_when, None
            if condition:
                await eventually(condition)
                raise UnreachableError("host", "the wire broke")
            await stdout(chunk)

        return await super().execute(argv, source(), sink, stderr)


@pytest.fixture
async def wired():
    runner = HelperRunner(Wire(), "host")
    yield runner
    await runner.close()


async def test_a_script_needs_no_second_word_from_the_caller(wired):
    await sh(wired, "true")
    await asyncio.sleep(0.05)
    wired.plain.sends_left = 2  # The request, and the script on its heels.
    script = "for n in {1..100}; do echo $n; sleep 0.001; done"
    assert len((await run_script(wired, "host", "counting", script)).split()) == 100
    assert wired.plain.starts == 1


async def test_a_command_whose_answer_was_lost_is_not_run_again(wired, home):
    helper = await sh(wired, "echo $PPID")
    wired.plain.breaks_when = (home / "count").exists
    try:
        with pytest.raises(UnreachableError, match="the connection was lost"):
            await sh(wired, "echo x >>count")
        assert await sh(wired, "cat count") == "x"
    finally:
        await sh(wired, f"kill {helper}")


async def test_commands_get_the_environment_of_the_plain_runner(wired, monkeypatch):
    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    show = "env | grep -v '^_=\\|^SHLVL=' | sort; umask; grep SigIgn /proc/self/status"
    assert await sh(wired, show) == await sh(wired.plain, show)


async def test_more_commands_than_the_helper_has_room_for_run_beside_it(wired, monkeypatch):
    monkeypatch.setattr("raycluster_sdk.runners.helper.runner._MOST_CALLS", 3)
    meet = "touch $$; until [ $(ls | wc -l) = 5 ]; do sleep 0.02; done; echo $PPID"
    assert len(set(await asyncio.gather(*(sh(wired, meet) for _ in range(5))))) == 2


async def test_one_session_serves_all_commands_and_leaves_nothing(rack, helped, pool):
    rack[0].configure_sshd("MaxSessions 1")
    rack[0].path("~/.bashrc").write_text("echo a banner; echo >>~/shells")
    meet = "touch at-$$; until [ $(ls at-* | wc -l) = 12 ]; do sleep 0.05; done; echo met"
    assert await asyncio.gather(*(sh(helped(), meet) for _ in range(12))) == ["met"] * 12
    assert (logins(rack[0]), rack[0].path("~/shells").read_text()) == (1, "\n")
    assert await sh(helped(), "rm at-* shells; pgrep -u $USER 'pytho[n]'; ls -A . /tmp") == (
        ".:\n.bashrc\n.ssh\n\n/tmp:"
    )
    assert (rack[0].processes(), len(rack[0].helpers())) == ({}, 1)
    await pool.close()
    await eventually(lambda: not rack[0].helpers())


@pytest.mark.parametrize("python", ["rm $python", "ln -sf /bin/false $python"])
async def test_a_host_without_a_working_python_runs_the_same_commands(rack, helped, python):
    rack[0].configure_sshd("SetEnv PATH=/usr/bin:/bin")
    rack[0].run(f"python=/usr/bin/python3; {python}", "root")
    assert await run_script(helped(), "host", "asking", "hostname") == b"host0\n"
    assert (await sh(helped(), "cat /proc/$PPID/comm")).startswith("sshd")


async def test_the_kit_passes_with_the_helper_and_without(helped):
    for runner in (helped(), for_bulk(helped())):
        (await check_runner(runner)).raise_for_failures()


async def test_a_connection_that_died_unnoticed_costs_no_error(rack, helped):
    await sh(helped(), "true")
    rack[0].drop_ssh()
    assert await run_script(helped(), "host", "counting", "echo x >>count; cat count") == b"x\n"
    rack[0].cut()
    rack[0].reboot()
    rack[0].mend()
    assert await sh(helped(), "echo y >>count; cat count") == "x\ny"


async def test_a_killed_helper_fails_its_commands_and_is_replaced(helped):
    with pytest.raises(UnreachableError, match="ended with status 137"):
        await sh(helped(), "kill -KILL $PPID")
    assert await sh(helped(), "cat /proc/$PPID/comm") == "raycluster"


async def test_a_fresh_login_gets_a_new_helper_and_the_old_one_ends(rack, helped):
    task, _ = await started(helped(), "echo up; until [ -e stop ]; do sleep 0.05; done")
    rack[0].run(f"usermod -aG video {rack.user}", "root")
    await helped().open(fresh=True)
    assert "video" in await sh(helped(), "id -Gn; touch stop")
    assert await task == 0
    await eventually(lambda: len(rack[0].helpers()) == 1)


async def test_the_helper_and_its_commands_end_when_the_caller_dies(rack):
    program = f"""
import asyncio, os
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.runners.ssh.pool import SshPool
from tests.runners.calls import started

async def main():
    login = Login(name="a", address={rack[0].ip!r}, user={rack.user!r}, key={rack.key!r})
    await started(SshPool().runner(login, AuthConfig()), "sleep 0.1; echo up; cat; touch ended")
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    await eventually(lambda: not rack[0].processes() and not rack[0].helpers())
    assert rack[0].path("~/ended").exists()
