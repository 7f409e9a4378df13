"""A script written for Ray's launcher, on real hosts."""

import contextlib
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from raycluster_sdk import CommandError
from raycluster_sdk import compat as sdk
from tests.support.containers import free_port
from tests.support.host import wait_until

pytestmark = pytest.mark.ray

SMALL = "--num-cpus=1 --object-store-memory=80000000"


@pytest.mark.slow
def test_a_launcher_file_with_stock_commands(rack, tmp_path, capsys):
    head, worker = rack[0], rack[1]
    (tmp_path / "app").mkdir()
    (tmp_path / "app/note").write_text("hello\n")
    (tmp_path / "app/link").symlink_to("note")
    keys = rack.config_dict(
        workers=[1],
        file_mounts={"~/app": str(tmp_path / "app")},
        head_start_ray_commands=[
            "ray stop",
            "ulimit -c unlimited && ray start --head --port=6379"
            f" --autoscaling-config=~/ray_bootstrap_config.yaml {SMALL}",
        ],
        worker_start_ray_commands=["ray stop", f"ray start --address=$RAY_HEAD_IP:6379 {SMALL}"],
    )
    del keys["ray"]
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(keys))
    path = str(tmp_path / "cluster.yaml")
    try:
        assert sdk.create_or_update_cluster(path)["max_workers"] == 1
        sdk.create_or_update_cluster(path, no_restart=True)
        assert sdk.get_head_node_ip(path) == head.ip
        assert sdk.get_worker_node_ips(path) == [worker.ip]
        assert sdk.run_on_cluster(path, cmd=r"printf '\377'", with_output=True) == b"\xff"
        assert capsys.readouterr() == ("", "")
        sdk.run_on_cluster(path, cmd="cat app/note", run_env="host")
        assert capsys.readouterr() == ("hello\n", "")
        with pytest.raises(CommandError):
            sdk.run_on_cluster(path, cmd="exit 1")

        there = {"ip_address": worker.ip}
        sdk.rsync(path, source=str(tmp_path / "app"), target="~/copy", down=False, **there)
        assert worker.run("cat copy/app/link") == "hello\n"
        sdk.rsync(path, source="~/copy/app", target=str(tmp_path / "back"), down=True, **there)
        assert (tmp_path / "back/app/link").readlink().name == "note"
        assert (tmp_path / "back/app/note").read_text() == "hello\n"

        port = free_port()
        with ThreadPoolExecutor() as threads:
            waiting = "until [ -e enough ]; do sleep 0.1; done"
            call = threads.submit(sdk.run_on_cluster, path, cmd=waiting, port_forward=(port, 8265))
            try:
                wait_until(lambda: call.done() or dashboard_answers(port), "the forward")
                assert not call.done(), call.result()
            finally:
                head.run("touch enough")
        assert not dashboard_answers(port)

        sdk.teardown_cluster(path, workers_only=True)
        assert sdk.get_worker_node_ips(path) == []
        assert worker.processes() == {}
        assert sdk.get_head_node_ip(path) == head.ip
    finally:
        sdk.teardown_cluster(path)
    assert head.processes() == {}
    with pytest.raises(RuntimeError):
        sdk.get_head_node_ip(path)


def dashboard_answers(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/api/gcs_healthz"):
        return True
    return False
