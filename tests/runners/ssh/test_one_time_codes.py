"""Hosts that ask for a one-time code: by the callback, or through the user's own connection."""

import asyncio
import socket

import pytest

from raycluster_sdk import Cluster
from raycluster_sdk.errors import UnreachableError
from raycluster_sdk.runners.helper.runner import for_bulk
from raycluster_sdk.testing import check_runner
from tests.runners.calls import eventually, logins, sh, started
from tests.support.one_time_codes import ask_for_codes, control_master

PASSWORD = "corr3ct"


async def use_it_all(cluster, folder):
    (folder / "file").write_text("sent")
    await cluster.upload(folder / "file", "file")
    results = await asyncio.gather(*(cluster.run("cat file") for _ in range(15)))
    assert [result.stdout for result in results] == ["sent"] * 15
    address = await cluster.forward(22)
    with socket.create_connection(address, timeout=20) as client:
        assert await asyncio.to_thread(client.recv, 4) == b"SSH-"


async def test_one_code_serves_commands_copies_and_forwards(rack, tmp_path):
    codes, asked = ask_for_codes(rack[0]), []

    def answer(host, prompt):
        asked.append((host, prompt))
        return codes.pop()

    async with Cluster(rack.config(0, (), auth={"ssh_password": answer})) as cluster:
        await use_it_all(cluster, tmp_path)
    assert asked == [(rack[0].ip, "Verification code: ")]
    assert (logins(rack[0]), rack[0].sshd_log().count("[preauth]")) == (1, 0)


async def test_a_password_is_remembered_and_a_code_never_is(rack, connect):
    codes, asked = ask_for_codes(rack[0], PASSWORD), []
    codes.append("87654321")

    # As written for a release that passed no prompt.
    def answer(subject, password=PASSWORD):
        asked.append(subject)
        return password if subject == rack[0].ip else codes.pop()

    runner = connect(key=None, ssh_password=answer)
    with pytest.raises(UnreachableError, match="and a password and a code"):
        await runner.open()
    await runner.open()
    await runner.open(fresh=True)
    host, code = rack[0].ip, f"{rack[0].ip}: Verification code: "
    assert asked == [host, code, host, code, code]
    await eventually(lambda: logins(rack[0]) == 2)  # sshd logs a login after it has answered.


@pytest.mark.parametrize(
    ("password", "said"), [(None, "If it asks for a one-time code"), ("x", "'Verification code:'")]
)
async def test_without_a_callback_the_error_names_the_ways_in(rack, connect, password, said):
    ask_for_codes(rack[0])
    with pytest.raises(UnreachableError, match=f"{said}.*callback.*ControlMaster"):
        await connect(ssh_password=password).open()


async def test_the_users_connection_serves_everything_and_outlives_us(rack, tmp_path, helped, pool):
    with control_master(rack, rack[0], ask_for_codes(rack[0])[0]) as master:
        async with Cluster(rack.config(0, ())) as cluster:
            await use_it_all(cluster, tmp_path)
        (await check_runner(for_bulk(helped()))).raise_for_failures()
        await pool.close()
        await eventually(lambda: not rack[0].helpers() and not rack[0].processes())
        assert (logins(rack[0]), master.poll()) == (1, None)


async def test_a_jump_host_is_passed_through_the_users_connection(rack, helped):
    with control_master(rack, rack[0], ask_for_codes(rack[0])[0]):
        for number in (1, 2):
            came_from = await sh(helped(number, jump_host=rack[0].ip), "echo ${SSH_CLIENT%% *}")
            assert came_from == rack[0].ip
    assert logins(rack[0]) == 1


async def test_our_own_login_takes_over_from_a_master_that_ends(rack, helped):
    with control_master(rack, rack[0], "") as master:
        task, _ = await started(helped(), "echo up; cat")
        assert logins(rack[0]) == 1
        master.kill()
        with pytest.raises(UnreachableError, match="ControlMaster connection was lost"):
            await task
    assert (await sh(helped(), "echo back"), logins(rack[0])) == ("back", 2)


async def test_new_groups_take_a_login_of_our_own(rack, helped):
    with control_master(rack, rack[0], ""):
        await sh(helped(), "true")
        rack[0].run(f"usermod -aG video {rack.user}", "root")
        await helped().open(fresh=True)
        assert "video" in await sh(helped(), "id -Gn")


async def test_a_master_whose_link_is_silent_is_given_up(rack, helped, clock):
    with control_master(rack, rack[0], ""):
        task, _ = await started(helped(), "echo up; cat")
        rack[0].cut()
        with pytest.raises(UnreachableError, match="stopped answering"):
            await clock.hurry(task)
