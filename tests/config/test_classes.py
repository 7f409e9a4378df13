import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from rich.pretty import pretty_repr

from raycluster_sdk.config import model
from raycluster_sdk.config.model import (
    AuthConfig,
    ClusterConfig,
    DockerConfig,
    FileMount,
    Hooks,
    Host,
    ProviderConfig,
    RayConfig,
    WorkerGroup,
)
from raycluster_sdk.errors import ConfigWarning
from tests.config.samples import FULL, HOSTS, load, load_text, refusal


def test_python_values_are_normalised_to_what_loading_gives():
    built = ClusterConfig(
        provider=ProviderConfig(head_ip="a", worker_ips=["b", "c"]),
        file_mounts={"/a": "x", "/b": Path("y"), "/c": FileMount(Path("z"), "sync")},
        ray={"head_start_params": {"--num_cpus": 0}},
        docker=DockerConfig(image=""),
    )
    assert built == load(
        file_mounts={"/a": "x", "/b": "y", "/c": {"source": "z", "on_change": "sync"}},
        ray={"head_start_params": {"num-cpus": 0}},
    )
    assert built.file_mounts["/b"] == FileMount("y")
    assert built.ray.head_start_params == {"num-cpus": 0}
    assert built.provider.worker_ips == ("b", "c")
    assert built.docker is None


def test_a_config_shares_nothing_with_its_input():
    options = {"HostConfig": {"Dns": ["192.0.2.1"]}}
    docker = DockerConfig(image="x", engine_options=options)
    options["HostConfig"]["Dns"].clear()
    assert json.dumps(docker.engine_options) == '{"HostConfig": {"Dns": ["192.0.2.1"]}}'


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.env.update(A="b"),
        lambda config: config.env.__ior__({"A": "b"}),
        lambda config: config.worker_groups["gpu"].env.setdefault("A", "b"),
        lambda config: config.docker.engine_options["HostConfig"].pop("Dns"),
        lambda config: config.docker.engine_options["HostConfig"]["Dns"].append("x"),
        lambda config: setattr(config.ray, "port", 1),
    ],
)
def test_nothing_inside_can_be_changed(tmp_path, change):
    with pytest.raises((TypeError, AttributeError)):
        change(load_text(tmp_path, FULL))


def test_copies_are_equal_and_hash_alike(tmp_path):
    config = load_text(tmp_path, FULL)
    copies = [pickle.loads(pickle.dumps(config)), copy.deepcopy(config), attrs.evolve(config)]
    assert {config, *copies} == {config}
    assert {each.base_dir for each in copies} == {str(tmp_path)}


def test_evolve_checks_again():
    assert attrs.evolve(load(), env={"A": "b"}).env == {"A": "b"}
    assert "max_workers" in str(refusal(attrs.evolve, load(), min_workers=2, max_workers=1))


@pytest.mark.parametrize(
    ("build", "paths"),
    [
        (lambda: Host("a b", ssh_port=0), {"host", "ssh_port"}),
        (lambda: ProviderConfig(worker_ips="ab"), {"worker_ips"}),
        (lambda: RayConfig(port="6379", usage_stats="false"), {"port", "usage_stats"}),
        (lambda: WorkerGroup(env={"A": 1}, min_workers=True), {"env.A", "min_workers"}),
        (lambda: ClusterConfig(provider=HOSTS, ray={"prot": 1}), {"ray.prot"}),
        (lambda: ClusterConfig(provider=HOSTS, auth=RayConfig()), {"auth"}),
        (lambda: ClusterConfig(provider=None), {"provider"}),
    ],
)
def test_constructors_are_as_strict_as_loading(build, paths):
    assert {problem.path for problem in refusal(build).problems} == paths


def test_a_repeat_is_dropped_without_changing_the_callers_provider():
    provider = ProviderConfig(head_ip="a", worker_ips=["b", "a"])
    with pytest.warns(ConfigWarning, match="already listed as the head") as caught:
        config = ClusterConfig(provider=provider)
    assert caught[0].filename == __file__
    assert (config.provider.worker_ips, provider.worker_ips) == (("b",), ("b", "a"))


def test_repr_shows_no_secret():
    config = load(
        auth={"ssh_password": "hunter2", "ssh_passphrase": "hunter2"},
        env={"A": "hunter2"},
        docker={"image": "x", "run_options": ["-e A=hunter2"]},
        ray={"head_start_params": {"redis_password": "hunter2", "num-cpus": 7}},
        worker_groups={"g": {"env": {"A": "hunter2"}}},
    )
    assert "hunter2" not in repr(config)
    assert "'num-cpus': 7" in repr(config)


def test_repr_hides_secrets_inside_any_text():
    commands = ["API_KEY=hunter2 make", "use known-value-123", "make all"]
    lists = ["initialization", "setup", "head_setup", "worker_setup", "worker_start_ray"]
    config = load(
        **{f"{name}_commands": commands for name in lists},
        hooks=dict.fromkeys(attrs.fields_dict(Hooks), commands),
        activate='export HF_TOKEN="it\'s hunter2"',
        auth={"ssh_password": "it's hunter2", "ssh_proxy_command": "via 'it'\\''s hunter2' %h"},
        ray={"head_start_params": {"storage": "s3://me:hunter2@bucket", "redis-password": "h2"}},
        worker_groups={"g": {"env": {"A": "known-value-123"}, "setup_commands": commands}},
    )
    group = config.worker_groups["g"]
    for show in (repr, str, pretty_repr):
        for section in (config, config.auth, config.hooks, config.ray, group):
            assert "hunter2" not in show(section) and "h2" not in show(section)
        assert "known-value" not in show(config) + show(group)
    assert "('API_KEY=<hidden> make', 'use <hidden>', 'make all')" in repr(group)


def test_every_section_has_the_repr_that_hides_secrets():
    sections = [each for each in vars(model).values() if isinstance(each, type) and attrs.has(each)]
    assert {each.__repr__ for each in sections} == {ClusterConfig.__repr__}


def test_a_port_range_takes_in_the_dashboard_unless_its_port_is_given():
    ports = {"port_range": "20000-20499"}
    for given, port in (({}, "auto"), ({"dashboard_port": 8265}, 8265)):
        config = load(ray=ports | given)
        assert config.ray == RayConfig(**ports, **given)
        assert config.ray.dashboard_port == port
        assert ClusterConfig.from_dict(config.to_dict()) == attrs.evolve(config) == config
    assert load(ray=ports | {"head_start_params": {"dashboard-port": 9000}})
    assert type(RayConfig().dashboard_port) is int


def test_round_trips(tmp_path):
    config = load_text(tmp_path, FULL)
    assert ClusterConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    path = tmp_path / "out.yaml"
    assert config.to_yaml(path) == path.read_text(encoding="utf-8")
    assert ClusterConfig.from_yaml(path) == config
    assert path.stat().st_mode & 0o777 == 0o600


def test_defaults_are_left_out():
    assert load(ray={"port": 6379}, env={}, auth_mode="token").to_dict() == {"provider": HOSTS}


def test_writing_keeps_a_files_mode_and_link(tmp_path):
    real, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    assert load().to_yaml(link) == real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640
    assert "cannot write" in str(refusal(load().to_yaml, tmp_path / "missing" / "x.yaml"))


def test_a_callback_cannot_be_written(tmp_path):
    path = tmp_path / "out.yaml"
    path.write_text("old")
    config = load(auth=AuthConfig(ssh_password=lambda host: "hunter2"))
    assert "auth.ssh_password: a callback" in str(refusal(config.to_yaml, path))
    assert path.read_text() == "old"


def test_importing_the_classes_imports_no_parser():
    code = "import sys, raycluster_sdk.config.hosts; print({'yaml', 'cattrs'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
