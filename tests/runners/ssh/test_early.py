"""Sessions that are opened ahead of their scripts."""

import asyncio
import sys

import pytest

from raycluster_sdk.runners.script import run_script
from tests.runners.calls import eventually, logins, sh


async def script(runner, text):
    return (await run_script(runner, "host", "testing", text)).decode().strip()


async def test_a_script_finds_its_session_open_and_nothing_runs_meanwhile(
    rack, connect, monkeypatch
):
    runner, lines = connect(), []
    assert await script(runner, "echo 1") == "1"
    await eventually(lambda: not rack[0].processes())
    kind = sys.modules["asyncssh"].SSHClientConnection
    create = kind.create_session
    monkeypatch.setattr(
        kind,
        "create_session",
        lambda *given, **options: lines.append(given[2]) or create(*given, **options),
    )
    assert [await script(runner, f"echo {n}") for n in range(12)] == list(map(str, range(12)))
    assert lines == ["exit 255"] * 12
    assert logins(rack[0]) == 1


async def test_a_reboot_that_went_unnoticed_runs_the_script_once(rack, connect):
    await script(connect(), "true")
    rack[0].cut()
    rack[0].reboot()
    rack[0].mend()
    assert await script(connect(), "echo x >>count; cat count") == "x"


@pytest.mark.parametrize("limit", [1, 2, 10])
async def test_it_takes_no_place_that_a_command_needs(rack, connect, limit):
    rack[0].configure_sshd(f"MaxSessions {limit}")
    for call in (script, script, sh, script):
        assert await call(connect(), "echo x") == "x"
    meet = "touch $$; until [ $(ls | wc -l) = 12 ]; do sleep 0.1; done; echo met"
    assert (
        await asyncio.gather(*(call(connect(), meet) for call in (script, sh) * 6)) == ["met"] * 12
    )
