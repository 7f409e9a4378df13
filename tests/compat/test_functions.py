import ast
import importlib.util
import inspect
import io
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from raycluster_sdk import (
    ClusterConfig,
    CommandError,
    ConfigError,
    DisruptionError,
    NotRunningError,
    UnreachableError,
    blocking,
    compat,
)
from tests.support.drivers import intercept

WORKERS = ["192.0.2.2", "192.0.2.3"]


def starts(fake):
    return sum(call.step == "start" for call in fake.calls)


@pytest.mark.ray
@pytest.mark.parametrize("name", compat.__all__)
def test_signatures_are_rays(name):
    # Read, since importing Ray takes seconds.
    source = Path(importlib.util.find_spec("ray").origin).parent / "autoscaler/sdk/sdk.py"
    (theirs,) = (n for n in ast.parse(source.read_text()).body if getattr(n, "name", "") == name)
    (ours,) = ast.parse(inspect.getsource(getattr(compat, name))).body
    for node in (*ast.walk(theirs.args), *ast.walk(ours.args)):
        if isinstance(node, ast.arg):
            node.annotation = None
    assert ast.unparse(ours.args) == ast.unparse(theirs.args)


def test_the_result_has_defaults_and_loads_again_from_anywhere(fake, tmp_path):
    (tmp_path / "app").mkdir()
    path = tmp_path / "cluster.yaml"
    path.write_text("provider: {type: fake, head_ip: 192.0.2.1}\nfile_mounts: {~/app: app}\n")
    result = compat.create_or_update_cluster(str(path), no_config_cache=True)
    assert result["cluster_name"] == "default"
    assert (result["max_workers"], result["setup_commands"], result["auth"]) == (0, [], {})
    assert result["provider"]["worker_ips"] == []
    assert result["file_mounts"] == {"~/app": str(tmp_path / "app")}
    assert compat.create_or_update_cluster(result) == result
    assert starts(fake) == 1


def test_every_local_path_in_the_result_is_absolute(fake, tmp_path):
    (tmp_path / "needs.txt").write_text("numpy\n")
    (tmp_path / "key").touch()
    path = tmp_path / "cluster.yaml"
    path.write_text(
        "provider: {type: fake, head_ip: h, worker_ips: [{host: a, ssh_private_key: key}]}\n"
        "python_env: {requirements: needs.txt}\n"
    )
    result = compat.create_or_update_cluster(path)
    assert result["python_env"]["requirements"] == str(tmp_path / "needs.txt")
    assert result["provider"]["worker_ips"][0]["ssh_private_key"] == str(tmp_path / "key")
    assert compat.create_or_update_cluster(result) == result
    assert starts(fake) == 2


def test_no_restart_takes_only_changes_that_restart_nothing(config, fake):
    compat.create_or_update_cluster({**config, "min_workers": 1}, no_restart=True)
    fake.crash(WORKERS[0])
    compat.create_or_update_cluster(config, no_restart=True)
    assert compat.get_worker_node_ips(config) == WORKERS
    before = starts(fake)
    with pytest.raises(DisruptionError, match=r"(?s)nothing was changed.*192.0.2.1: env"):
        compat.create_or_update_cluster({**config, "env": {"A": "1"}}, no_restart=True)
    assert starts(fake) == before


def test_an_update_that_would_kill_jobs_says_where_force_is(running, fake):
    fake.on_job("train", seconds=600)
    with blocking.Cluster(ClusterConfig.from_dict(running)) as cluster:
        cluster.submit("train")
    with pytest.raises(DisruptionError, match=r"blocking.Cluster\(config\).up\(force=True\)"):
        compat.create_or_update_cluster({**running, "env": {"A": "1"}})


@pytest.mark.parametrize(
    ("function", "arguments", "remedy"),
    [
        (compat.create_or_update_cluster, {"restart_only": True}, "Leave it out"),
        (compat.teardown_cluster, {"keep_min_workers": True}, "add workers_only=True"),
        (compat.run_on_cluster, {"cmd": "true", "stop": True}, "call teardown_cluster"),
        (compat.run_on_cluster, {"cmd": "true", "run_env": "vm"}, "auto, host or docker"),
        (compat.run_on_cluster, {"port_forward": 8265}, "local port, remote port"),
        (compat.run_on_cluster, {"port_forward": [(1, 70000)]}, "local port, remote port"),
        (compat.rsync, {"source": "a", "target": None, "down": False}, "both source and target"),
        (compat.rsync, {"source": None, "target": None, "down": True}, "needs a source"),
    ],
)
def test_refusals_come_before_any_contact(config, fake, function, arguments, remedy):
    with pytest.raises(ConfigError, match=remedy):
        function({**config, "min_workers": 1}, **arguments)
    assert fake.calls == []


def test_a_config_of_the_wrong_kind():
    with pytest.raises(ConfigError, match="a dict or the path"):
        compat.get_head_node_ip(None)


def test_without_a_cluster(config, fake):
    with pytest.raises(RuntimeError, match="create_or_update_cluster first"):
        compat.get_head_node_ip(config)
    with pytest.raises(RuntimeError):
        compat.rsync(config, source="a", target="b", down=True)
    with pytest.raises(NotRunningError):
        compat.run_on_cluster(config, cmd="true")
    assert compat.get_worker_node_ips(config) == []
    compat.teardown_cluster(config, workers_only=True)
    compat.teardown_cluster(config, keep_min_workers=True)
    assert starts(fake) == 0


def test_a_silent_head_is_not_an_empty_cluster(running, fake):
    fake.outage("head")
    with pytest.raises(UnreachableError, match=r"^cannot reach 192.0.2.1: injected outage$"):
        compat.get_worker_node_ips(running)


@pytest.mark.parametrize(
    ("switches", "address"),
    [
        ({}, "203.0.113.9"),
        ({"use_internal_ips": True}, "192.0.2.1"),
        ({"use_internal_ips": True, "use_external_head_ip": True}, "203.0.113.9"),
    ],
)
def test_the_heads_outside_address(config, switches, address):
    config["provider"] |= {"external_head_ip": "203.0.113.9", **switches}
    compat.create_or_update_cluster(config)
    assert compat.get_head_node_ip(config) == address


def test_names_and_containers_give_rays_addresses(config):
    config["provider"]["worker_ips"] = ["ops@192.0.2.2:2222", "alias"]
    compat.create_or_update_cluster(config)
    written, named = compat.get_worker_node_ips(config)
    assert (written, named[:7]) == ("192.0.2.2", "198.18.")
    counted = {"cluster_name": "counted", "provider": {"type": "fake"}}
    compat.create_or_update_cluster(counted)
    assert compat.get_head_node_ip(counted).startswith("198.18.")


def test_workers_only_leaves_the_head_and_other_changes_alone(running, fake):
    changed = {**running, "env": {"A": "1"}}
    compat.teardown_cluster(changed, workers_only=True)
    assert compat.get_worker_node_ips(running) == []
    assert compat.get_head_node_ip(running) == "192.0.2.1"
    assert starts(fake) == 3
    compat.create_or_update_cluster(running)
    assert compat.get_worker_node_ips(running) == WORKERS


def test_workers_only_finds_a_host_that_left_the_list(running):
    running["provider"]["worker_ips"].pop()
    with pytest.raises(DisruptionError, match=r"192.0.2.3 left the config"):
        compat.teardown_cluster({**running, "env": {"A": "1"}}, workers_only=True)
    compat.teardown_cluster(running, workers_only=True)
    assert compat.get_worker_node_ips(running) == []


def test_keep_min_workers_in_each_group(fake):
    groups = {"gpu": {"min_workers": 1, "max_workers": 3}}
    config = {"provider": {"type": "fake"}, "min_workers": 2, "worker_groups": groups}
    with blocking.Cluster(ClusterConfig.from_dict(config)) as cluster:
        cluster.up()
        cluster.scale(4, group="worker")
        cluster.scale(3, group="gpu")
        compat.teardown_cluster(config, True, True)
        assert [node.group for node in cluster.status().nodes] == [None, "worker", "worker", "gpu"]
        assert not cluster.plan()
        compat.teardown_cluster(config, True)
        compat.teardown_cluster(config, True, True)
    assert compat.get_worker_node_ips(config) == []


def test_output_is_shown_or_returned(running, fake, capsys):
    fake.on_command("talk", stdout="é\n", stderr="noise\n")
    fake.on_command("fail", exit_code=2)
    assert compat.run_on_cluster(running, cmd="talk", run_env="docker") == 0
    assert capsys.readouterr() == ("é\n", "noise\n")
    assert compat.run_on_cluster(running, cmd="talk", with_output=True) == "é\n".encode()
    assert compat.run_on_cluster(running) == 0
    assert capsys.readouterr() == ("", "")
    with pytest.raises(CommandError, match="status 2"):
        compat.run_on_cluster(running, cmd="fail")


def test_output_that_the_terminal_cannot_show(running, fake, monkeypatch):
    fake.on_command("talk", stdout="café\n")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    compat.run_on_cluster(running, cmd="talk")
    assert terminal.buffer.getvalue() == b"caf?\n"


def test_tmux_gets_the_command_as_one_argument(running, fake):
    wanted = "'tmux' new -d bash -c " + shlex.quote("echo 'a' # note\nexec bash")
    fake.on_command(wanted, stdout="detached")
    found = compat.run_on_cluster(running, cmd="echo 'a' # note", tmux=True, with_output=True)
    assert found == b"detached"


def test_forwards_without_a_command_last_until_an_interrupt(running, fake, monkeypatch):
    forwarded = []

    async def forward(method, node, address, port=0):
        forwarded.append((port, address[1]))
        return "fake.invalid", port

    def interrupt(seconds):
        raise KeyboardInterrupt

    intercept(fake, forward=forward)
    monkeypatch.setattr("raycluster_sdk.compat.commands.time", SimpleNamespace(sleep=interrupt))
    with pytest.raises(KeyboardInterrupt):
        compat.run_on_cluster(running, port_forward=[(8001, 8265), (8002, 6006)])
    assert forwarded[-2:] == [(8001, 8265), (8002, 6006)]
