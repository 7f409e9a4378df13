"""Whatever a manifest holds, out comes a config or a ConfigError."""

import copy
import os
import random

import yaml

from raycluster_sdk import ClusterConfig, ConfigError
from tests.config.test_fuzz import PIECES
from tests.kuberay.manifests import (
    cluster_spec,
    from_field,
    from_secret,
    group,
    held,
    mounting,
    ray_job,
    role,
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300")) // 2
VALUES = [
    *(None, True, False, 0, -1, 2, 1.5, 10**30, float("inf"), "", " ", "a", "head", "worker"),
    *("${A}", "$(A)", "$(IP)", "'", "../a", "/", ".", "a:b", "a\nb", "\0", "é", "1e99", "9" * 5000),
    *("ray start", "ray stop", "{}", "Memory", "status.podIP", "metadata.labels['a']"),
    *([], [None], ["a"], [[]], [{}], {}, {"a": None}, {"a": "b"}, {"name": "v"}, {"\0": 1}),
]
ARGUMENTS = {"volumes": {"claim": "/data"}, "variables": {"A": "1"}}
PROVIDERS = [None, {"type": "fake", "head_ip": "h", "worker_ips": ["a"]}]


def full_manifest():
    items = [{"key": "k", "path": "a/b", "mode": 420}]
    downward = {"items": [{"path": "n", "fieldRef": {"fieldPath": "metadata.namespace"}}]}
    sources = {
        "a": {"configMap": {"name": "c", "items": items}},
        "b": {"projected": {"sources": [{"secret": {"name": "s"}}, {"downwardAPI": downward}]}},
        "c": {"hostPath": {"path": "/a", "type": "Directory"}},
        "d": {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
        "e": {"persistentVolumeClaim": {"claimName": "claim"}},
    }
    head = role(
        {
            "volumes": [{"name": name, **source} for name, source in sources.items()],
            "securityContext": {"fsGroup": 1, "sysctls": [{"name": "a.b", "value": "1"}]},
            "hostAliases": [{"ip": "192.0.2.1", "hostnames": ["db"]}],
            "initContainers": [{"image": "example/ray:1", "command": ["true"]}],
        },
        {"port": "7000", "dashboard-host": "0.0.0.0", "resources": "'{\"A\": 1}'"},
        env=[
            from_secret("A", "s", "k"),
            from_field("IP", "status.podIP"),
            {"name": "B", "value": "c"},
        ],
        envFrom=[{"configMapRef": {"name": "c"}, "prefix": "C_"}],
        volumeMounts=[{"name": name, "mountPath": f"/{name}", "subPath": ""} for name in sources],
        resources={"limits": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": 1}},
        securityContext={"runAsUser": 1, "capabilities": {"drop": ["ALL"]}},
        ports=[{"containerPort": 80, "hostPort": 80}],
        lifecycle={"preStop": {"exec": {"command": ["sh", "-c", "ray stop"]}}},
        workingDir="/a",
    )
    worker = group(section={"labels": {"a": "b"}, "resources": {"A": "1"}}, command=["true"])
    spec = cluster_spec(
        head,
        [worker],
        authOptions={"mode": "token"},
        autoscalerOptions={"idleTimeoutSeconds": 1},
        gcsFaultToleranceOptions={"redisAddress": "a:1", "redisPassword": {"value": "b"}},
    )
    submitter = role(**mounting("/s", {"secret": {"secretName": "s"}}), command=["submit"])
    job = ray_job(
        rayClusterSpec=spec,
        submitterPodTemplate=submitter["template"],
        runtimeEnvYAML="working_dir: .",
        entrypointResources='{"A": 1}',
        metadata={"a": "b"},
        backoffLimit=1,
    )
    return [job, held("ConfigMap", "c", data={"k": "v"}), held("Secret", "s", data={"k": "dg=="})]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def survives(load, text, rng):
    try:
        arguments = {**ARGUMENTS, "provider": rng.choice(PROVIDERS)}
        config = (
            load.job(text, **arguments).config if rng.random() < 0.8 else load(text, **arguments)
        )
    except ConfigError as error:
        assert error.problems
        return False
    assert ClusterConfig.from_dict(config.to_dict()) == config
    assert "\\0" not in config.to_yaml()
    assert load.export(config)["kind"] == "RayCluster"
    return True


def as_text(documents):
    return yaml.dump_all(documents, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))


def test_any_value_in_any_place(load):
    loaded = 0
    for seed in range(ROUNDS):
        rng, documents = random.Random(seed), full_manifest()
        spots = list(places(documents))
        for parent, key in rng.sample(spots, rng.choice((1, 1, 3))):
            other, its_key = rng.choice(spots)
            parent[key] = copy.deepcopy(
                rng.choice(VALUES) if rng.random() < 0.8 else other[its_key]
            )
        loaded += survives(load, as_text(documents), rng)
    assert ROUNDS // 10 < loaded < ROUNDS


def test_any_damage_to_the_text(load):
    whole, loaded = as_text(full_manifest()), 0
    for seed in range(ROUNDS // 2):
        rng = random.Random(seed)
        at = rng.randrange(len(whole))
        text = whole[:at] + rng.choice(PIECES) + whole[at + rng.randrange(4) :]
        loaded += survives(load, text, rng)
    assert 0 < loaded < ROUNDS // 2
