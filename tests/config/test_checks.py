import pytest

from raycluster_sdk.config.model import ClusterConfig
from tests.config.samples import HOSTS, load, load_text, refusal

FAKE = {"type": "fake"}
IMAGE = {"image": "x"}
HEAD = {"head_start_ray_commands": ["ray start --head"]}
WORKER = {"worker_start_ray_commands": ["ray start"]}


def group(**keys):
    return {"worker_groups": {"g": keys}}


def worker(host):
    return {"provider": {**HOSTS, "worker_ips": [host]}}


@pytest.mark.parametrize(
    ("keys", "path", "words"),
    [
        ({"min_workers": "2"}, "min_workers", "without quotes"),
        ({"min_workers": 1.0}, "min_workers", "whole number"),
        ({"min_workers": True}, "min_workers", "got a boolean"),
        ({"supervise": True}, "supervise", "its keys are restart, idle_minutes, max_hours"),
        ({"min_workers": -1}, "min_workers", "0 or more"),
        ({"min_workers": 2, "max_workers": 1}, "min_workers", "more than max_workers"),
        ({"upscaling_speed": float("nan")}, "upscaling_speed", "finite"),
        ({"upscaling_speed": 10**5000}, "upscaling_speed", "finite"),
        ({"setup_commands": "ls"}, "setup_commands", "expected a list"),
        ({"setup_commands": ["ls", None]}, "setup_commands[1]", "got null"),
        ({"setup_commands": [{"echo a": "b"}]}, "setup_commands[0]", "quote"),
        ({"setup_commands": ["a\0"]}, "setup_commands[0]", "NUL"),
        ({"setup_comands": []}, "setup_comands", "did you mean 'setup_commands'"),
        ({"ssh_user": "me"}, "ssh_user", "belongs under auth"),
        ({"base_dir": "/"}, "base_dir", "unknown key"),
        ({"env": {"A": None}}, "env.A", "got null"),
        ({"env": {"1A": "b"}}, "env.1A", "no digit first"),
        ({"env": {1: "b"}}, "env", "keys"),
        ({"cluster_name": ""}, "cluster_name", "1 to 255"),
        ({"cluster_name": "a\nb"}, "cluster_name", "control"),
        ({"cluster_name": "a" * 256}, "cluster_name", "1 to 255"),
        ({"auth_mode": "tokn"}, "auth_mode", "did you mean 'token'"),
        ({"auth": {"host_key_policy": False}}, "auth.host_key_policy", "quote 'off'"),
        ({"auth": {"ssh_port": 65536}}, "auth.ssh_port", "65535"),
        ({"auth": {"ssh_user": "-oX"}}, "auth.ssh_user", "user name"),
        ({"file_mounts": {"/a": ""}}, "file_mounts['/a'].source", "empty"),
        ({"update": {"batch_size": 0}}, "update.batch_size", "more than 0"),
        ({"update": {"health_timeout_s": 0}}, "update.health_timeout_s", "more than 0"),
        ({"update": {"on_drain_timeout": "hold"}}, "update.on_drain_timeout", "stop, halt"),
        ({"hooks": {"health_check": "true"}}, "hooks.health_check", "expected a list"),
        ({"ray": {"port_range": "20000"}}, "ray.port_range", "LOW-HIGH"),
        ({"ray": {"port_range": "20000:20499"}}, "ray.port_range", "LOW-HIGH"),
        ({"ray": {"port_range": "20499-20000"}}, "ray.port_range", "lower port first"),
        ({"ray": {"port_range": "65000-65536"}}, "ray.port_range", "1024 to 65535"),
        ({"ray": {"port_range": "1-2000"}}, "ray.port_range", "1024 to 65535"),
        ({"ray": {"port_range": "20000-20030"}}, "ray.port_range", "holds 31"),
        ({"ray": {"port_range": "${PORTS}"}}, "ray.port_range", "placeholder"),
        ({"ray": {"interface": "eth0; ls"}}, "ray.interface", "such as ib0"),
        ({"ray": {"interface": "eth*"}}, "ray.interface", "such as ib0"),
        ({"ray": {"interface": "10.0.0.0/33"}}, "ray.interface", "not a subnet"),
        ({"ray": {"interface": "10.0.0.5"}}, "ray.interface", "ray_ip"),
        ({"config_version": 2, "new_key": 1}, "config_version", "upgrade"),
        ({"config_version": "1"}, "config_version", "whole number"),
        ({**HEAD, "ray": {"head_start_params": {"a": 1}}}, "ray.head_start_params", "combined"),
        ({**WORKER, **group(start_params={"a": 1})}, "worker_groups.g.start_params", "combined"),
        ({"ray": {"port": 8265}}, "ray.dashboard_port", "same as"),
        ({"ray": {"head_start_params": {"block": True}}}, "ray.head_start_params.block", "remove"),
        (group(start_params={"a-b": 1, "a_b": 2}), "worker_groups.g.start_params.a_b", "twice"),
        (group(resources={"a": 0.5}), "worker_groups.g.resources.a", "whole"),
        (group(labels={"a": "b c"}), "worker_groups.g.labels.a", "63"),
        (group(labels={"a..b/c": ""}), "worker_groups.g.labels['a..b/c']", "prefix"),
        (group(image="x"), "worker_groups.g.image", "needs Docker"),
        (group(run_options=["--init"]), "worker_groups.g.run_options", "needs Docker"),
        ({"worker_groups": {"../x": {}}}, "worker_groups['../x']", "name"),
        ({"worker_groups": {"head": {}}}, "worker_groups.head", "another name"),
        (
            {"worker_groups": {"worker": {"max_workers": 1}}},
            "worker_groups.worker.max_workers",
            "top",
        ),
        (worker({"host": "b", "group": "g"}), "provider.worker_ips[0].group", "not in"),
        (worker({"host": "b:1", "ssh_port": 2}), "provider.worker_ips[0].ssh_port", "differs"),
        (worker({"hots": "b"}), "provider.worker_ips[0].hots", "did you mean 'host'"),
        (worker("b, c"), "provider.worker_ips[0]", "one host"),
        (worker("-oProxyCommand=x"), "provider.worker_ips[0]", "one host"),
        (worker("1:2:3"), "provider.worker_ips[0]", "IPv6"),
        ({"provider": {}}, "provider.head_ip", "required"),
        ({"provider": {"head": "a"}}, "provider.head", "did you mean 'head_ip'"),
        ({"provider": {**FAKE, "worker_ips": ["b"]}}, "provider.head_ip", "required"),
        ({"provider": {**FAKE, "region": "b"}}, "provider.region", "unknown key"),
        ({"provider": {**HOSTS, "host": "tcp://a"}}, "provider.host", "no meaning"),
        ({"provider": {"type": "locl"}}, "provider.type", "did you mean 'local'"),
        ({"provider": {"type": "docker"}}, "docker.image", "need an image"),
        (
            {"provider": {"type": "docker", "head_ip": "a"}, "docker": IMAGE},
            "provider.head_ip",
            "min_",
        ),
        ({"docker": {"container_name": "c"}}, "docker.image", "need an image"),
        ({"docker": {"head_image": "x"}}, "docker.image", "worker_image"),
        ({"docker": {"imgae": "x", "container_name": "c"}}, "docker.imgae", "'image'"),
        ({"docker": {**IMAGE, "container_name": "a/b"}}, "docker.container_name", "letters"),
        ({"docker": {**IMAGE, "run_options": ["--nope"]}}, "docker.run_options", "--nope"),
        (
            {"docker": {**IMAGE, "head_run_options": ["--nope"]}},
            "docker.head_run_options",
            "--nope",
        ),
        (
            {"docker": IMAGE, **group(run_options=["--nope"])},
            "worker_groups.g.run_options",
            "--nope",
        ),
    ],
)
def test_one_mistake_gives_one_problem(keys, path, words):
    (problem,) = refusal(load, **keys).problems
    assert problem.path == path
    assert words in problem.message


@pytest.mark.parametrize(
    "keys",
    [
        {"ray": {"port_range": "20000-20031", "interface": "bond0.100"}},
        {"ray": {"interface": "10.1.2.3/16"}},
        {"ray": {"interface": "fd00::/64"}},
        {"hooks": {"health_check": ["true"]}, "update": {"on_drain_timeout": "halt"}},
        {"cluster_name": "My cluster (é)/2"},
        {**HEAD, "ray": {"worker_start_params": {"num-cpus": 1}}},
        {"head_start_ray_commands": [], "ray": {"port": "auto"}},
        {"docker": {"head_image": "x", "worker_image": "registry:5000/y@sha256:ab"}},
        {"provider": FAKE, "min_workers": 3, **group(max_workers=2)},
        {
            "docker": {
                **IMAGE,
                "run_options": ["--shm-size"],
                "head_run_options": ["1g"],
                "worker_run_options": ["2g"],
            }
        },
    ],
)
def test_accepted(keys):
    config = load(**keys)
    assert ClusterConfig.from_dict(config.to_dict()) == config


def test_a_null_key_is_absent():
    nulls = dict.fromkeys(["docker", "env", "setup_commands", "cluster_name", "config_version"])
    assert load(**nulls, ray={"port": None}) == load(config_version=1) == load()


def test_every_problem_is_listed_with_its_place(tmp_path):
    text = """\
provider:
  head_ip: a
  worker_ips:
    - null
    - b c
ray:
  usage_stats: "false"
  head_start_params: {a: 1}
head_start_ray_commands: [x]
hoks: {}
"""
    error = refusal(load_text, tmp_path, text)
    assert [(problem.line, problem.path) for problem in error.problems] == [
        (4, "provider.worker_ips[0]"),
        (5, "provider.worker_ips[1]"),
        (7, "ray.usage_stats"),
        (8, "ray.head_start_params"),
        (10, "hoks"),
    ]
    assert f"{tmp_path}/cluster.yaml:10: hoks: unknown key; did you mean 'hooks'?" in str(error)


def test_a_third_party_provider_gets_its_keys_as_options(tmp_path, monkeypatch):
    package = tmp_path / "rack-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: rack\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[raycluster_sdk.providers]\nrack = absent:Rack\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = load(provider={"type": "rack", "row": [1], "options": {"host": "x"}}, min_workers=9)
    assert config.provider.options == {"row": (1,), "host": "x"}
    assert ClusterConfig.from_dict(config.to_dict()) == config
    assert load(provider={**HOSTS, "type": "rack"}).provider.head_ip == "a"
