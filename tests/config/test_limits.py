"""What could never start is refused at once, and what can start still loads."""

import subprocess

import pytest

from raycluster_sdk import ClusterConfig
from raycluster_sdk.config import limits
from raycluster_sdk.config.environment import checked_env
from tests.config.samples import load, refusal

FAKE = {"provider": {"type": "fake"}}
LARGE = "hunter2 " * 12_500
LONGEST = "x" * (limits.MAX_ARGUMENT - len("A=\0"))


def variables(count, prefix="V"):
    return {f"{prefix}{n}": LARGE for n in range(count)}


def group(**keys):
    return {"worker_groups": {"g": keys}}


@pytest.mark.parametrize(
    ("keys", "path", "words"),
    [
        ({"env": {"A": LARGE * 2}}, "env.A", "128 KiB"),
        ({"env": {"A": LONGEST + "x"}}, "env.A", "128 KiB"),
        ({"env": {"A": "é" * 70_000}}, "env.A", "140,002 bytes"),
        (group(env={"A": LARGE * 2}), "worker_groups.g.env.A", "128 KiB"),
        ({"env": variables(21), **group()}, "env", "1,984 KiB"),
        ({"env": variables(11), **group(env=variables(10, "W"))}, "worker_groups.g.env", "shared"),
        ({"ray": {"head_start_params": {"a": LARGE, "b": LARGE}}}, "ray.head_start_params", "127"),
        (
            {"ray": {"worker_start_params": {"a": {"b": LARGE * 2}}}},
            "ray.worker_start_params",
            "127",
        ),
        (
            {"ray": {"worker_start_params": {"a": LARGE}}, **group(start_params={"b": LARGE})},
            "worker_groups.g.start_params",
            "127 KiB",
        ),
        (group(resources={f"r{n}": 1 for n in range(20_000)}), "worker_groups.g.resources", "127"),
        (group(labels={f"l{n}": "x" * 60 for n in range(2000)}), "worker_groups.g.labels", "127"),
        ({"cluster_synced_files": ["x" * 4096]}, "cluster_synced_files[0]", "4,095"),
        (
            {"docker": {"image": "x", "run_options": [f"-e A={LONGEST}x"]}},
            "docker.run_options[0]",
            "128 KiB",
        ),
        ({**FAKE, "min_workers": 100_000_000}, "min_workers", "100,000"),
        (
            {**FAKE, "min_workers": 50_000, **group(min_workers=50_001)},
            "worker_groups.g.min_workers",
            "100,001 workers in all",
        ),
        ({"update": {"drain_timeout_s": 1e16}}, "update.drain_timeout_s", "9e15"),
        ({"update": {"ready_timeout_s": float("inf")}}, "update.ready_timeout_s", "finite"),
    ],
)
def test_too_much_is_refused(keys, path, words):
    (problem,) = refusal(load, **keys).problems
    assert problem.path == path
    assert words in problem.message
    assert "hunter2" not in problem.message


@pytest.mark.parametrize(
    "keys",
    [
        {**FAKE, "min_workers": limits.MAX_WORKERS, "max_workers": 10**18},
        {"setup_commands": ["#" * 2**20], "activate": "#" * 2**20},
        {"env": variables(20), **group(env=variables(20))},
        {"update": {"command_timeout_s": 2**63 - 1, "drain_timeout_s": 1e12}},
    ],
)
def test_what_works_still_loads(keys):
    config = load(**keys)
    assert ClusterConfig.from_dict(config.to_dict()) == config


@pytest.mark.filterwarnings("ignore::raycluster_sdk.ConfigWarning")
def test_listed_hosts_cut_any_count():
    assert load(min_workers=10**8).min_workers == 10**8


@pytest.mark.parametrize("keys", [{"workers": 10**8}, {"max_workers": 10**8}])
def test_this_machine_has_a_lower_limit(keys):
    assert "at most 10,000" in str(refusal(ClusterConfig.local, **keys))


def test_the_largest_variables_that_load_can_start_a_process():
    env = load(env={"A": LONGEST, **variables(18)}).env
    assert subprocess.run(["/bin/sh", "-c", "exit 7"], env=env).returncode == 7


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        (["A=hunter2"], {}, "must be a mapping"),
        ({"A": 1}, {}, "env.A: the value must be a string"),
        ({1: "hunter2"}, {}, "name must be a string"),
        ({"A": "hunter2\0"}, {}, "NUL"),
        ({"A-B": "hunter2"}, {}, "letters, digits"),
        ({"A": LARGE * 2}, {}, "128 KiB"),
        ({"A": LARGE}, {"base": variables(20)}, "1,984 KiB"),
        (variables(2), {"for_job": True}, "127 KiB"),
        ({"A=hunter2": ""}, {"for_job": True}, "hold ="),
    ],
)
def test_the_variables_of_a_call_are_checked(env, keys, words):
    message = str(refusal(checked_env, env, **keys))
    assert words in message
    assert "hunter2" not in message


def test_good_variables_are_copied():
    assert checked_env(None) == {}
    assert checked_env(variables(2)) == variables(2)
    assert checked_env({"a.b": ""}, for_job=True) == {"a.b": ""}
