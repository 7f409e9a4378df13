"""The rack itself: what other tests rely on it for."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.host import wait_until
from tests.support.rack import Rack

pytestmark = pytest.mark.sshd


def answers(host):
    try:
        with socket.create_connection((host.ip, 22), timeout=0.5):
            return True
    except OSError:
        return False


def test_hosts_are_apart_and_have_no_route_out(rack):
    rack[0].run("touch ~/mine /tmp/mine /dev/shm/mine; sleep 600 &")
    rack[0].run("touch /opt/rack-test-file", "root")
    wait_until(lambda: list(rack[0].processes().values()) == ["sleep 600"], "sleep")
    assert rack[1].processes() == {}
    for path in ("~/mine", "/tmp/mine", "/dev/shm/mine", "/opt/rack-test-file"):
        assert [host.path(path).exists() for host in rack[:2]] == [True, False]
    assert not Path("/opt/rack-test-file").exists()
    assert rack[0].run("ip route show default; ip -6 route show default") == ""
    assert rack[0].run("head -c 4 </dev/tcp/host1/22") == "SSH-"
    assert rack[0].run("python -c 'import sys; print(sys.prefix)'").strip() == sys.prefix


def test_cut_reboot_and_reset(rack):
    host = rack[0]
    host.run("touch kept; sleep 600 &")
    host.cut()
    assert not answers(host)
    host.mend()
    host.reboot()
    wait_until(lambda: answers(host), "the host")
    assert (host.processes(), host.path("~/kept").exists()) == ({}, True)
    host.reset()
    assert not host.path("~/kept").exists()


def test_config_merges_into_small_defaults(rack):
    config = rack.config(1, [2], auth={"ssh_port": 22}, worker_start_ray_commands=["true"])
    assert (config.provider.head_ip, config.provider.worker_ips) == (rack[1].ip, (rack[2].ip,))
    assert (config.auth.ssh_user, config.auth.ssh_port) == (rack.user, 22)
    assert (config.ray.head_start_params["num-cpus"], config.ray.worker_start_params) == (1, {})
    assert config.cluster_name == rack.config().cluster_name


def test_a_shared_home():
    with Rack(2, shared_home=True) as rack:
        rack[0].run("echo shared >file")
        assert rack[1].run("cat file") == "shared\n"
        rack.reset()
        assert rack[1].run("ls") == ""


@pytest.mark.usefixtures("rack")
def test_hosts_die_with_a_killed_test_and_their_files_are_swept():
    program = (
        "from tests.support.rack import Rack\n"
        "with Rack(1) as rack:\n"
        "    print(rack.network.folder, rack[0].path('/run/sshd.pid'), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", program], cwd=root, text=True, **pipes) as test:
        folder, sign_of_life = map(Path, test.stdout.readline().split())
        (folder / "left").touch()
        assert sign_of_life.exists()
        test.kill()
    wait_until(lambda: not sign_of_life.exists(), "the host to die")
    with Rack(1):
        wait_until(lambda: not (folder / "left").exists(), "the sweep")


def test_each_host_has_its_own_engine_with_the_same_images(docker_rack):
    images, (first, second) = docker_rack.images, docker_rack[:2]
    identify = f"docker image inspect --format '{{{{.Id}}}}' {images.v1}"
    assert first.run(identify) == second.run(identify)
    run = f"docker run --rm {' '.join(images.run_options)}"
    assert (
        first.run(f"{run} {images.nonroot} python -c 'import os; print(os.getuid())'") == "1000\n"
    )
    images.build("v1", "ENV IMAGE_TAG=new", host=first)
    said = [host.run(f"{run} {images.v1} printenv IMAGE_TAG") for host in (first, second)]
    assert said == ["new\n", "v1\n"]
    first.reset()
    assert first.run(identify) == second.run(identify)
