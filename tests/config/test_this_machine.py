import pickle
import subprocess
import sys
import sysconfig

import pytest

from raycluster_sdk.config.hosts import logins, worker_bounds
from raycluster_sdk.config.model import ClusterConfig, RayConfig
from tests.config.samples import refusal


def test_nodes_are_loopback_addresses_run_directly():
    config = ClusterConfig.local("demo", 1, max_workers=2, worker_groups={"g": {"min_workers": 1}})
    assert [(each.name, each.group) for each in logins(config) if each.direct] == [
        ("127.0.0.2", "worker"),
        ("127.0.0.3", "worker"),
        ("127.0.0.4", "worker"),
        ("127.0.0.5", "g"),
    ]
    assert worker_bounds(config) == {"worker": (1, 2), "g": (1, 1)}
    assert worker_bounds(ClusterConfig.local(workers=300)) == {"worker": (300, 300)}


@pytest.mark.parametrize("form", [dict, RayConfig])
def test_defaults_go_under_the_callers_values(form):
    given = form(
        port=7000, head_start_params={"num_cpus": 0}, worker_start_params={"object_store_memory": 1}
    )
    ray = ClusterConfig.local(ray=given).ray
    assert (ray.port, ray.dashboard_port) == (7000, "auto")
    assert ray.head_start_params == {"object-store-memory": 200 * 2**20, "num-cpus": 0}
    assert ray.worker_start_params == {"object-store-memory": 1}


def test_own_start_commands_get_free_ports_but_no_params():
    config = ClusterConfig.local(head_start_ray_commands=["a"], worker_start_ray_commands=["b"])
    assert config.ray == RayConfig(port="auto", dashboard_port="auto")


def test_activate_puts_the_scripts_folder_first(monkeypatch):
    folder = "/my env/it's $HOME/bin"
    monkeypatch.setattr(sysconfig, "get_path", lambda name: folder)
    script = f'{ClusterConfig.local().activate}; echo "$PATH"'
    path = subprocess.check_output(["/bin/sh", "-c", script], env={"PATH": "/a b"}, text=True)
    assert path == f"{folder}:/a b\n"
    assert ClusterConfig.local(activate="true").activate == "true"


def test_another_process_gets_an_equal_config():
    code = (
        "import pickle, sys; from raycluster_sdk.config.model import ClusterConfig; "
        "pickle.dump(ClusterConfig.local('a', 2), sys.stdout.buffer)"
    )
    theirs = pickle.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert {theirs} == {ClusterConfig.local("a", 2)}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"workers": -1}, "0 or more"),
        ({"workers": "2"}, "whole number"),
        ({"workers": 10**9}, "at most"),
        ({"workers": 2, "max_workers": 1}, "more than max_workers"),
        ({"min_workers": 1}, "`workers`"),
        ({"envv": {}}, "did you mean 'env'"),
    ],
)
def test_bad_arguments(keys, words):
    assert words in str(refusal(ClusterConfig.local, **keys))
