"""Whole lives of clusters on SSH hosts."""

import re

import aiohttp
import attrs
import pytest

from raycluster_sdk import (
    ApplyError,
    Cluster,
    CommandRunner,
    ConflictError,
    LocalProvider,
    Plan,
    Provider,
)
from raycluster_sdk.model.requests import Command
from raycluster_sdk.runners.ssh.pool import SshPool
from tests.support.clusters import changed, kinds, node_ids, only_declared
from tests.support.needs import require
from tests.support.rack import Rack
from tests.support.real import caller, leftovers, raylets

pytestmark = [pytest.mark.ray, pytest.mark.sshd]


async def jobs_status(url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.request("GET", f"{url}/api/jobs/", headers=headers) as reply:
        return reply.status


async def test_a_life_through_proxies_that_forward_only_the_protocols(rack, tmp_path, monkeypatch):
    head, a, b, c = rack
    (tmp_path / "run.sh").write_text("echo 1")
    keys = {
        "file_mounts": {"~/app": {"source": str(tmp_path), "on_change": "sync"}},
        "setup_commands": ["chmod +x app/run.sh; echo >>setups"],
    }
    first, pool = rack.config(0, (1, 2), **keys), SshPool()
    with caller(first) as other:
        other.communicate()
    assert other.returncode == 0
    # This client has no files in common with that one.
    (tmp_path.parent / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path.parent / "elsewhere"))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    local = LocalProvider(
        runner_factory=lambda login: only_declared(pool.runner(login, first.auth), CommandRunner)
    )
    async with Cluster(
        rack.config(0, (2, 1), **keys), provider=only_declared(local, Provider)
    ) as cluster:
        before = await node_ids(cluster)
        assert len(before) == 3
        assert not (await cluster.up()).plan
        assert a.run("stat -c %a $(find .local -name token -o -name record.json)") == "600\n" * 2
        assert head.run("ss -Hltn sport = 8265").split()[3::5] == ["127.0.0.1:8265"]
        url, token = await cluster.dashboard_url(), await cluster.auth_token()
        assert [await jobs_status(url, x) for x in ("", "guess", token)] == [401, 403, 200]
        assert not a.run("grep -rl 'PRIVATE KEY' . /tmp/ray*", check=False)

        plan = await cluster.plan(rack.config(0, (2, 3), **keys))
        assert [(each.kind, each.node) for each in plan.actions] == [
            ("remove", a.ip),
            ("create", c.ip),
        ]
        assert Plan.from_json(plan.to_json()) == plan
        await cluster.apply(plan)
        assert leftovers(a) == []
        assert (await node_ids(cluster)).items() >= {
            head.ip: before[head.ip],
            b.ip: before[b.ip],
        }.items()

        b.run("echo tampered >app/run.sh")
        c.run(f"kill -9 {raylets(c)[0]}")
        result = await cluster.up()
        assert kinds(result.plan) == {b.ip: "sync", c.ip: "restart"}
        (kept,) = result.kept
        assert b.path("~/app/run.sh").read_text() == "echo 1"
        b.reboot()
        assert kinds((await cluster.up()).plan) == {b.ip: "restart"}
        assert b.path("~/setups").read_text() == "\n"
        assert (await node_ids(cluster))[head.ip] == before[head.ip]

        plan = (await cluster.up(rack.config(1, (2, 3), **keys))).plan
        assert kinds(plan) == {head.ip: "remove", a.ip: "create", b.ip: "restart", c.ip: "restart"}
        assert leftovers(head) == []
        assert not await cluster.plan()
        assert (await (await cluster.submit("true")).wait()).ok

        a.run("pkill -9 gcs_server")
        assert kinds(await cluster.plan()) == dict.fromkeys((a.ip, b.ip, c.ip), "restart")
    async with Cluster(rack.config(1, (2,), **keys)) as cluster:
        await cluster.down()
        assert not (await cluster.down()).plan
        assert b.path(f"{kept.location}/run.sh").read_text() == "tampered\n"
        await cluster.down(volumes=True)
    await pool.close()
    assert [leftovers(host) for host in rack] == [[]] * 4


@pytest.mark.slow
async def test_a_shared_home_a_ray_address_and_the_users_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the-callers-token")
    with Rack(2, shared_home=True) as rack:
        head, worker = rack
        inner = {host: rack.network.ip(200 + n) for n, host in enumerate(rack)}
        for host, address in inner.items():
            host.run(f"ip address add {address}/24 dev $(ls /sys/class/net | grep -v lo)", "root")
        head.run("mkdir .ray; echo theirs >.ray/auth_token; echo 'a: 1' >ray_bootstrap_config.yaml")
        hosts = [{"host": host.ip, "ray_ip": address} for host, address in inner.items()]
        config = rack.config(
            hosts[0],
            hosts[1:],
            head_setup_commands=["echo made >/tmp/built"],
            cluster_synced_files=["/tmp/built", "/tmp/missing"],
            env={"RAY_AUTH_TOKEN": {"from_env": "RAY_AUTH_TOKEN"}},
        )
        async with Cluster(config) as cluster:
            await cluster.up()
            assert [node.address for node in (await cluster.status()).nodes] == [*inner.values()]
            assert await cluster.auth_token() == "the-callers-token"
            node = await cluster._handle.node("head")
            stale = attrs.evolve(node, head=attrs.evolve(node.head, token="of-an-earlier-life"))
            await cluster.provider.driver(stale).run(Command(text="true"))
            assert worker.path("/tmp/built").read_text() == "made\n"
            assert not await cluster.plan()

            other = changed(rack.config(1, ()), cluster_name="other")
            async with Cluster(other) as intruder:
                with pytest.raises(
                    ConflictError, match=f"in use by the cluster {rack.cluster_name}"
                ):
                    await intruder.up()

            worker.cut()
            async with Cluster(changed(config, auth={"connect_timeout_s": 2})) as fresh:
                with pytest.raises(ApplyError) as raised:
                    await fresh.down()
                assert list(raised.value.failed) == [worker.ip]
                worker.mend()
                await fresh.down()
        assert head.run("cat .ray/auth_token ray_bootstrap_config.yaml") == "theirs\na: 1\n"
        kept = [f"/home/{rack.user}/{name}" for name in (".ray", "ray_bootstrap_config.yaml")]
        assert [leftovers(host) for host in rack] == [kept, kept]


async def test_a_traced_head_without_authentication_calls_nobody(rack):
    head = rack[0]
    require(head.run("command -v strace", check=False), "needs strace")
    traced = "strace -f --seccomp-bpf -yy -e trace=connect -o trace $RAY_START_COMMAND"
    config = rack.config(
        workers=(),
        auth_mode="disabled",
        ray={"port": "auto"},
        head_start_ray_commands=[f"{traced} --num-cpus=1 --object-store-memory=80000000 &"],
    )
    async with Cluster(config) as cluster:
        await cluster.up()
        assert await cluster.auth_token() is None
        assert (await (await cluster.submit("true")).wait()).ok
        assert not await cluster.plan()
        await cluster.down()
    calls = [line for line in head.path("~/trace").read_text().splitlines() if "<TCP" in line]
    targets = {
        found for line in calls for found in re.findall(r'"(?:::ffff:)?([0-9a-f.:]+)"', line)
    }
    assert head.ip in targets
    assert targets <= {head.ip, "127.0.0.1", "::1"}


@pytest.mark.slow
async def test_ipv6_behind_a_jump_host_and_a_host_that_is_written_anew(rack, home):
    head, worker, bastion, _ = rack
    (home / ".ssh").mkdir(exist_ok=True)
    (home / ".ssh/config").write_text(f"Host boss\n  HostName {head.ipv6}\n")
    keys = {"auth": {"jump_host": bastion.ip}}
    async with Cluster(rack.config(head.ipv6, (worker.ipv6,), **keys)) as cluster:
        await cluster.up()
        assert [node.address for node in (await cluster.status()).nodes] == [head.ipv6, worker.ipv6]
        assert (await (await cluster.submit("ray list nodes")).wait()).ok
    async with Cluster(rack.config("boss", (), **keys)) as cluster:
        plan = await cluster.plan()
        assert kinds(plan) == {head.ipv6: "remove", worker.ipv6: "remove", "boss": "create"}
        assert plan.conflicts == ()
        await cluster.down()
    assert [leftovers(host) for host in rack] == [[]] * 4
