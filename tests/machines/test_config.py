"""The keys of pools and of Slurm."""

import pytest

from raycluster_sdk import Cluster, ClusterConfig, ConfigError
from raycluster_sdk.config import launcher, rules
from raycluster_sdk.config.hosts import shared_hosts, worker_bounds

SLURM = {"type": "slurm"}
POOL = {"type": "pool", "hosts": ["a", "b", {"host": "c", "group": "gpu"}]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"provider": {"type": "pool"}}, "provider.hosts: this key is required"),
        ({"provider": {**POOL, "head_ip": "a"}}, "head_ip: has no meaning for type: pool"),
        ({"provider": {**POOL, "login": "a"}}, "login: is for type: slurm"),
        ({"provider": POOL, "head": {"sbatch": {"time": 1}}}, "head.sbatch: is for type: slurm"),
        ({"provider": SLURM, "machine": {"size": 1}}, "machine: has no meaning"),
        ({"provider": SLURM, "docker": {"image": "ray"}}, "containers are not supported"),
        ({"provider": {**SLURM, "sbatch": {"container-image": "x"}}}, "containers are not"),
        ({"provider": {**SLURM, "sbatch": {"nodes": 4}}}, "one job for each node"),
        ({"provider": {**SLURM, "sbatch": {"job_name": "x"}}}, "decided by the library"),
        ({"provider": {**SLURM, "sbatch": {"arr": "1-3"}}}, "arr: is short for array"),
        ({"provider": SLURM, "head": {"sbatch": {"wr": "x"}}}, "short for wrap"),
        ({"provider": SLURM, "worker_groups": {"a": {"sbatch": {"test": True}}}}, "test-only"),
        ({"provider": {**SLURM, "sbatch": {"contai": "x"}}}, "containers are not"),
        ({"provider": {**SLURM, "sbatch": {"c": 4}}}, "long name"),
        ({"provider": {"type": "local", "coordinator_address": "a:1"}}, "type: pool"),
    ],
)
def test_mistakes(data, message):
    with pytest.raises(ConfigError, match=message):
        ClusterConfig.from_dict(data)


def test_options_that_only_begin_like_refused_ones_are_taken():
    sbatch = {"nodes": 1, "wait-all-nodes": 1, "contiguous": True, "part": "a", "nodelist": "b"}
    assert ClusterConfig.from_dict({"provider": {**SLURM, "sbatch": sbatch}}).provider.sbatch


def test_a_time_stays_as_it_is_written_and_ports_are_free_ones(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text("provider: {type: slurm, sbatch: {time: 4:00:00, cpus_per_task: 4}}")
    config = ClusterConfig.from_yaml(path)
    assert config.provider.sbatch == {"time": "4:00:00", "cpus-per-task": 4}
    assert (config.ray.port, config.ray.dashboard_port) == ("auto", "auto")
    assert ClusterConfig.from_dict(config.to_dict()) == config


def test_groups_take_marked_hosts_or_else_unmarked_ones():
    config = ClusterConfig.from_dict({"provider": POOL, "worker_groups": {"gpu": {}, "cpu": {}}})
    offered = {x: [each.name for each in shared_hosts(config, x)] for x in (None, "gpu", "cpu")}
    assert offered == {None: ["a", "b"], "gpu": ["c"], "cpu": ["a", "b"]}
    assert worker_bounds(config) == {"worker": (0, 1), "gpu": (0, 1), "cpu": (0, 1)}


def test_other_types_keep_their_own_keys_and_names(monkeypatch):
    for module in (rules, launcher):
        monkeypatch.setattr(module, "third_party_providers", lambda: ["booked", "slurm"])
    for kind in ("booked", "slurm"):
        config = ClusterConfig.from_dict({"provider": {"type": kind, "hosts": 3, "login": "x"}})
        assert (config.provider.options, config.ray.port) == ({"hosts": 3, "login": "x"}, 6379)
    with pytest.raises(ConfigError, match="is for type: pool"):
        ClusterConfig.from_dict({"provider": {"head_ip": "a", "hosts": ["b"]}})


def test_a_custom_type_needs_an_instance():
    with pytest.raises(ConfigError, match="needs an instance"):
        Cluster(ClusterConfig.from_dict({"provider": {"type": "custom"}}))
