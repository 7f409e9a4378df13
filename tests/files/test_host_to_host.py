"""Large mounts and images on real hosts. A setup command fails, so that no Ray is started."""

import random
import shlex

import pytest

from raycluster_sdk import ApplyError
from raycluster_sdk.events import Notice
from raycluster_sdk.files import depot
from tests.support.host_disk import python_folders
from tests.support.real import taken_down
from tests.support.uplink import bytes_sent

SIZE = 8 * 2**20


async def sent_up_to_setup(cluster, rack):
    before = bytes_sent(rack)
    with pytest.raises(ApplyError, match="exit 7"):
        await cluster.up(force=True)
    return bytes_sent(rack) - before


def direct_copies(events):
    return [each.node for each in events if isinstance(each, Notice) and "directly" in each.message]


@pytest.fixture
def depot_keys(monkeypatch):
    """A line of each private key that is made for a depot."""
    keys, make = [], depot._make_identity

    def noted():
        key, certificate = make()
        keys.append(key.splitlines()[2])
        return key, certificate

    monkeypatch.setattr(depot, "_make_identity", noted)
    return keys


def files_with(host, keys):
    """Among the host's own files. The Python that it borrows may be mounted in these folders."""
    borrowed = "".join(f"-path {shlex.quote(each)} -prune -o " for each in python_folders())
    patterns = shlex.join(f"-e{each}" for each in ("PRIVATE KEY", *keys))
    search = f"find ~ /tmp /var/tmp /dev/shm {borrowed}-type f -exec grep -lsF {patterns} {{}} +"
    return host.run(search, check=False).split()


async def test_a_mount_crosses_the_uplink_once(rack, tmp_path, depot_keys):
    source, chance, events = tmp_path / "weights", random.Random(0), []
    config = rack.config(
        file_mounts={"~/weights": str(source)},
        setup_commands=["exit 7"],
        ray={"port_range": "20000-20499"},
    )
    async with taken_down(config, on_event=events.append) as cluster:
        for open_ports, copies, direct in ((["20000:20499"], 1, 0), ([], 3, 2)):
            for host in rack:
                host.firewall(6379, *open_ports, verdict="REJECT")
            source.write_bytes(chance.randbytes(SIZE))
            assert copies < await sent_up_to_setup(cluster, rack) / SIZE < copies + 0.2
            assert len(direct_copies(events)) == direct
            for host in rack[:3]:
                assert host.path("~/weights").read_bytes() == source.read_bytes()
                assert not host.listening()
                assert not [line for line in host.processes().values() if "python" in line]
                assert files_with(host, depot_keys) == []
    rack[0].run(f"echo {depot_keys[0]} >/tmp/left")
    assert files_with(rack[0], depot_keys) == ["/tmp/left"]


@pytest.mark.slow
async def test_an_image_and_its_mount_cross_once(docker_rack, monkeypatch, tmp_path):
    rack, events = docker_rack, []
    head, worker, caller = rack.hosts
    monkeypatch.setenv("DOCKER_HOST", f"unix://{caller.path('/run/docker.sock')}")
    image = rack.images.build("app:1", "USER ray", "WORKDIR /home/ray", host=caller)
    archive = int(caller.run(f"docker save {image} | wc -c"))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/weights").write_bytes(random.Random(0).randbytes(SIZE))
    config = rack.config(
        workers=(1,),
        docker={"image": image, "image_source": "caller", "run_options": rack.images.run_options},
        file_mounts={"~/data": str(tmp_path / "data")},
        setup_commands=["stat -c %U:%s ~/data/weights; exit 7"],
    )
    async with taken_down(config, on_event=events.append) as cluster:
        assert await sent_up_to_setup(cluster, rack) < 1.2 * (archive + SIZE)
        assert direct_copies(events) == []
        for host in (head, worker):
            found = await cluster.run("stat -c %U:%s ~/data/weights", node=host.ip)
            assert found.stdout == f"ray:{SIZE}\n"
            assert not host.listening()
