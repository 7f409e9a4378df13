import copy

import pytest

from raycluster_sdk.config.hosts import worker_bounds
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigWarning
from tests.config.samples import HOSTS, load, load_text, refusal

OLD = """\
cluster_name: default
min_workers: 0
max_workers: 0
docker: {image: "", container_name: ""}
target_utilization_fraction: 0.8
provider: {type: local, head_ip: node-a, worker_ips: [node-b]}
auth: {ssh_user: me, ssh_private_key: ~/.ssh/id_rsa}
setup_commands: []
setup_commands: [conda activate ray && echo hi]
"""
RAYS_OWN = """region module worker_liveness_check worker_rpc_drain foreground_node_launch
disable_launch_config_check external_worker_ips"""


def test_an_old_file_loads_as_a_lone_head(tmp_path):
    with pytest.warns(ConfigWarning) as caught:
        config = load_text(tmp_path, OLD)
    idle, legacy, duplicate = (str(warning.message) for warning in caught)
    assert ":3: max_workers: 0 leaves one host idle" in idle
    assert ":5: target_utilization_fraction: ignored" in legacy
    assert "line 8 and line 9" in duplicate
    assert worker_bounds(config) == {"worker": (0, 0)}
    assert config.docker is None
    assert config.setup_commands == ("conda activate ray && echo hi",)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"initial_workers": 1}, "min_workers"),
        ({"autoscaling_mode": "default"}, "upscaling_speed"),
        ({"head_node": {}}, "head_node: ignored"),
        ({"worker_nodes": {"InstanceType": "x"}}, "worker_groups"),
        ({"available_node_types": {}}, "worker_groups"),
        ({"metadata": {"a": 1}}, "metadata: ignored"),
        ({"file_mounts_sync_continuously": True}, "for continuous sync"),
        ({"auth": {"ssh_public_key": "k.pub"}}, "auth.ssh_public_key: ignored"),
        ({"provider": {**HOSTS, "cache_stopped_nodes": True}}, "cache_stopped_nodes: ignored"),
        ({"provider": {**HOSTS, "setup_commands": []}}, "setup_commands: ignored"),
        ({"provider": {**HOSTS, "auth_mode": "token"}, "auth_mode": "token"}, "mode: ignored"),
        *(({"provider": {**HOSTS, key: "x"}}, f"{key}: ignored") for key in RAYS_OWN.split()),
        ({"provider": {**HOSTS, "worker_ips": ["b", "c", "A"]}}, "listed as the head"),
        ({"provider": {**HOSTS, "worker_ips": ["b", "c", "me@b:22"]}}, r"as worker_ips\[0\]"),
        ({"docker": {"container_name": "", "run_options": ["--init"]}}, "Docker is not used"),
    ],
)
def test_what_has_no_effect_is_dropped_with_a_warning(keys, words):
    data = {"provider": HOSTS, **keys}
    before = copy.deepcopy(data)
    with pytest.warns(ConfigWarning, match=words) as caught:
        assert ClusterConfig.from_dict(data) == load()
    assert [warning.filename for warning in caught] == [__file__]
    assert data == before


def test_stock_values_that_ask_for_nothing_are_quiet():
    docker = {"image": "", "container_name": "", "pull_before_run": True, "run_options": []}
    assert load(docker=docker, file_mounts_sync_continuously=False) == load(docker={}) == load()


def test_an_image_with_an_empty_name_says_that_docker_is_used():
    with pytest.warns(ConfigWarning, match="Docker is used"):
        assert load(docker={"image": "x", "container_name": ""}).docker.image == "x"


def test_counts_are_cut_to_the_hosts_before_they_are_compared():
    with pytest.warns(ConfigWarning, match="more than the 2 hosts") as caught:
        assert worker_bounds(load(min_workers=5, max_workers=3)) == {"worker": (2, 2)}
    assert len(caught) == 2


def test_a_file_that_ray_prepared_keeps_its_counts():
    types = {"local.cluster.node": {"min_workers": 1, "max_workers": 2, "node_config": {}}}
    with pytest.warns(ConfigWarning, match="only the worker counts"):
        assert worker_bounds(load(available_node_types=types)) == {"worker": (1, 2)}


def test_what_looks_like_a_slip_but_is_meant_loads_again_once_written():
    named = load(cluster_name={"text": "a-${B}"})
    labelled = load(cluster_name="default", env={"cluster_name": "x"})
    assert named.cluster_name == "a-${B}"
    for config in (named, labelled):
        assert ClusterConfig.from_dict(config.to_dict()) == config


def test_sample_names_are_pointed_out():
    with pytest.warns(ConfigWarning, match="auth.ssh_user: looks like a template placeholder"):
        load(auth={"ssh_user": "YOUR_USERNAME"})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"provider": {"type": "aws", "region": "x"}}, "cloud providers"),
        ({"provider": {"type": "local", "coordinator_address": "a:1"}}, "give head_ip"),
        ({"provider": {"head_ip": "a", "workers_ips": ["b"]}}, "did you mean 'worker_ips'"),
        ({"available_node_types": {"gpu": {}}}, "use worker_groups"),
        ({"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": {}}, "KubeRay"),
    ],
)
def test_what_cannot_work_is_refused_with_the_alternative(keys, words):
    (problem,) = refusal(load, **keys).problems
    assert words in problem.message
