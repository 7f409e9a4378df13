"""Addresses and checks on real hosts with real packet filters. No Ray is started."""

import importlib.metadata
import json
import shutil
import sys
import sysconfig

import pytest

import raycluster_sdk
from raycluster_sdk import ApplyError, Cluster, CommandError, LocalProvider
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.observe.nodes import find
from tests.node.tools import install_standin
from tests.support.clusters import changed, eventually
from tests.support.host import wait_until
from tests.support.real import leftovers

RAYS_RANGE = "10002:19999"
# Hosts share this machine's clock, so the shell is made to misread it.
_AN_HOUR_AHEAD = """
printf() {
    [[ $1 == *'%(%s)T'* ]] && set -- "$1" $((EPOCHSECONDS + 3600))
    builtin printf "$@"
}
"""
_ADDRESSES = """
import json, sys
from raycluster_sdk import ClusterConfig, blocking
for config in json.loads(sys.argv[1]):
    with blocking.Cluster(ClusterConfig.from_dict(config)) as cluster:
        print(cluster.status().nodes[0].address)
"""


def problems(report):
    return {(each.node, each.subject): each.message for each in report.findings if not each.ok}


async def observed(config, name):
    provider = LocalProvider()
    await provider.open()
    try:
        state = await find(provider, Layout(config).spec(name))
    finally:
        await provider.close()
    return state.address, state.interface


def hide(host, *paths):
    """Cover files or folders of the host, which may be on a read-only mount."""
    for path in paths:
        cover = "mount -t tmpfs none" if host.path(path).is_dir() else "mount --bind /dev/null"
        host.run(f"{cover} {path}", "root")


async def test_check_finds_packet_filters_in_both_directions_and_leaves_nothing(rack):
    head, a, b, c = rack
    head.firewall(6379, RAYS_RANGE)
    a.firewall(RAYS_RANGE)
    b.firewall("10002:19998", verdict="REJECT")
    c.run(f"iptables -A OUTPUT -d {head.ip} -p tcp --dport 6379 -j DROP", "root")
    async with Cluster(rack.config(0, (1, 2, 3))) as cluster:
        found = problems(await cluster.check())
    assert list(found) == [(b.ip, "network"), (c.ip, "network")]
    assert found[b.ip, "network"].startswith(
        f"the head {head.ip} cannot connect to the worker {b.ip} on port 19999 (raylet):"
        " connection refused. Allow TCP"
    )
    assert found[c.ip, "network"].startswith(
        f"the worker {c.ip} cannot connect to the head {head.ip} on port 6379 (GCS): no answer."
    )
    assert [leftovers(host) for host in rack] == [[]] * 4


async def test_check_finds_what_is_wrong_with_hosts(rack):
    head, a, b, c = rack
    hide(a, f"{sysconfig.get_path('scripts')}/ray", "/usr/bin/flock")
    a.run("mount -o remount,size=10m /dev/shm; mount -t tmpfs -o size=10m none /tmp", "root")
    b.run("echo 'ulimit -n 1024' >.bashrc; touch broken")
    smi = "#!/bin/sh\necho 'GPU 0: Made Up (UUID: GPU-1)'\n"
    b.run(f'printf %s "{smi}" >/usr/local/bin/nvidia-smi; chmod +x /usr/local/bin/*smi', "root")
    c.run("rm .ssh/authorized_keys")
    head.run(f"{sys.executable} -m http.server 6379 >/dev/null 2>&1 &")
    wait_until(lambda: 6379 in head.listening(), "the port to be taken")
    keys = {"activate": "test ! -e broken", "ray": {"worker_start_params": {"num-gpus": 1}}}
    async with Cluster(rack.config(0, (1, 2, 3), **keys)) as cluster:
        report = await cluster.check()
    found = problems(report)
    assert set(found) == {
        (head.ip, "ports"),
        *((a.ip, subject) for subject in ("tools", "ray", "shm", "disk", "gpus")),
        (b.ip, "open files"),
        (b.ip, "ray"),
        (c.ip, "login"),
    }
    assert found[a.ip, "tools"].startswith("flock not found")
    assert "Mend `activate`" in found[b.ip, "ray"]
    assert "nvidia-smi lists 1 (Made Up)" in str(report)


async def test_check_and_commands_on_hosts_work_before_there_are_containers(docker_rack):
    head, skewed, closed = rack = docker_rack
    skewed.path("~/.bashrc").write_text(_AN_HOUR_AHEAD)
    install_standin(skewed)
    skewed.run("./standin /var/tmp/theirs")
    docker = {"image": rack.images.v1, "run_options": rack.images.run_options}
    config = rack.config(docker=docker)
    async with Cluster(changed(config, activate="false")) as cluster:
        names = await cluster.run_all("hostname", where="host")
        assert [each.stdout for each in names.values()] == [f"{host.name}\n" for host in rack]

    closed.run("chmod 600 /run/docker.sock", "root")
    async with Cluster(changed(config, docker={"worker_image": "127.0.0.1:9/typo"})) as cluster:
        report = await cluster.check()
    found = problems(report)
    assert set(found) == {
        (skewed.ip, "clock"),
        (skewed.ip, "image"),
        (closed.ip, "engine"),
    }, str(report)
    assert "s ahead of the head's" in found[skewed.ip, "clock"]
    assert "it shares the machine with a Ray (pid" in str(report)
    assert f"Ray {importlib.metadata.version('ray')}, Python" in str(report)
    assert (head.run("docker ps -aq; docker volume ls -q"), leftovers(head)) == ("", [])


async def test_a_command_can_skip_a_broken_activate(rack):
    async with Cluster(rack.config(workers=(), activate="false")) as cluster:
        with pytest.raises(CommandError, match="activate"):
            await cluster.run("true", where="host")
        assert (await cluster.run("echo in", where="host", activate=False)).stdout == "in\n"


async def test_up_starts_nothing_while_a_host_lacks_ray_its_extras_or_the_interface(rack):
    head, a, b, _ = rack
    head.run(f"{sys.executable} -m venv --without-pip minimal")
    head.run("printf '#!%s\\n' ~/minimal/bin/python >minimal/bin/ray; chmod +x minimal/bin/ray")
    hide(a, f"{sysconfig.get_path('scripts')}/ray")
    for number, host in enumerate((head, a)):
        host.run(f"ip address add 198.18.0.{number + 1}/24 dev eth0", "root")
    keys = {"activate": "PATH=~/minimal/bin:$PATH", "ray": {"interface": "198.18.0.0/24"}}
    async with Cluster(rack.config(**keys)) as cluster:
        with pytest.raises(ApplyError) as raised:
            await cluster.up()
        failed = {name: str(error) for name, error in raised.value.failed.items()}
        assert "without ray[default]" in failed[head.ip]
        assert "Ray is not installed" in failed[a.ip]
        assert f"no address on ray.interface (198.18.0.0/24), only {b.ip} (eth0)" in failed[b.ip]
        # A probe's shell may outlast its answer by a moment.
        await eventually(lambda: not any(host.processes() for host in rack), 10)
        await cluster.down()
    assert [leftovers(host) for host in rack] == [[]] * 4


async def test_the_interface_picks_the_address_with_or_without_iproute2(rack):
    host = rack[0]
    host.run("ip link add ib0 up type veth peer name far; ip link set far up", "root")
    host.run(
        "ip address add 198.18.0.5/24 dev ib0; ip address add fd52::5/64 dev ib0 nodad", "root"
    )

    async def address(written=0, **ray):
        return await observed(rack.config(written, (), ray=ray), host.ip)

    for _ in range(2):
        assert await address() == (host.ip, "eth0")
        assert await address(interface="ib0") == ("198.18.0.5", "ib0")
        assert await address(interface="198.18.0.0/16") == ("198.18.0.5", "ib0")
        assert await address(interface="fd52::/64") == ("fd52::5", "ib0")
        with_own = {"host": host.ip, "ray_ip": host.ip}
        assert await address(with_own, interface="ib0") == (host.ip, "eth0")
        host.run(
            'for ip in $(type -aP ip); do mount --bind /dev/null "$ip"; done', "root", check=False
        )


def test_a_caller_whose_name_resolves_to_loopback_gets_an_address_that_workers_reach(rack):
    head, worker, *_ = rack
    head.run(f"sed -i 's/^{head.ip} /127.0.1.1 /' /etc/hosts", "root")
    head.run("ip link add docker0 up type bridge; ip address add 198.18.0.1/24 dev docker0", "root")
    shutil.copy(rack.key, head.path("~/key"))
    head.run(f"chown {rack.user} /home/{rack.user}/key", "root")
    # An editable install may point at a folder that the host does not have.
    shutil.copytree(raycluster_sdk.__path__[0], head.path("~/raycluster_sdk"))
    auth = {"auth": {"ssh_private_key": "~/key"}}
    configs = [
        rack.config_dict(head.name, (worker.name,), **auth),
        rack.config_dict(head.name, (), **auth),
        rack.config_dict("127.0.0.2", ("127.0.0.3",), **auth),
    ]
    head.path("~/addresses.py").write_text(_ADDRESSES)
    said = head.run(f"{sys.executable} addresses.py '{json.dumps(configs)}'")
    assert said.split() == [head.ip, head.ip, "127.0.0.2"]
