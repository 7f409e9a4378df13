"""A Slurm cluster behind a login node that asks for a one-time code."""

import asyncio
import socket
from urllib.parse import urlsplit

import pytest

from raycluster_sdk import Cluster
from tests.runners.calls import logins
from tests.support.clusters import eventually
from tests.support.one_time_codes import ask_for_codes, control_master

pytestmark = [pytest.mark.sshd, pytest.mark.ray, pytest.mark.slow]


async def test_the_users_one_login_serves_a_whole_life(slurm, tmp_path):
    (tmp_path / "data").write_text("sent")
    with control_master(slurm.rack, slurm.login, ask_for_codes(slurm.login)[0]):
        async with Cluster(slurm.config(1)) as cluster:
            await cluster.up()
            await cluster.upload(tmp_path / "data", "~/data")
            assert (await cluster.run("cat ~/data")).stdout == "sent"
            url = urlsplit(await cluster.dashboard_url())
            with socket.create_connection((url.hostname, url.port), timeout=60) as client:
                client.sendall(b"GET /api/healthz HTTP/1.0\r\n\r\n")
                assert await asyncio.to_thread(client.recv, 5) == b"HTTP/"
            await cluster.down()
        await eventually(lambda: not slurm.login.helpers())
    assert (logins(slurm.login), slurm.jobs()) == (1, {})
