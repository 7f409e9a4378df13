"""From a config to a RayCluster, and back."""

import json
import os
import random

import pytest
import yaml

from raycluster_sdk import ClusterConfig, ConfigError, kuberay
from raycluster_sdk.config.hosts import initial_counts, worker_bounds
from raycluster_sdk.config.mounts import content_of, mounts_of
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.updater.decide.fields import fields_of
from tests.kuberay.manifests import settings
from tests.support.clusters import counted

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300")) // 8
TEXTS = ["", "a b", "it's", '"q"', "$HOME", "${X}", "$(A)", "$$", "0755", "no", "é\n", "a: [b"]
VALUES = [{"text": each} if each == "${X}" else each for each in TEXTS]
SECRETS = ["hunter2-$(A)", "a-rather-long-value"]
RUN_OPTIONS = [
    *("--cpus 1.5", "--memory 2g", "--gpus 1", "--shm-size 1g", "--user 1:2", "--privileged"),
    *("-v /a:/b:ro", "-v data:/c", "--tmpfs /d:size=1m", "--cap-add IPC_LOCK", "--ipc host"),
    *("--group-add 5", "--add-host db:192.0.2.1", "-w /work", "-e a.b=c", "--sysctl a.b=1"),
]


def random_config(rng, run_options=()):
    def some(choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.4}

    def own():
        hooks = [["echo 'a' $B"], ["one", "two ${C}"]]
        inline = [{}, {"a/b c": "x", "d": {"text": "y", "mode": "755", "secret": True}}, {".": "z"}]
        return {
            "env": some({"A": VALUES, "B": VALUES, "TOKEN": SECRETS}),
            "hooks": some({"post_start": hooks, "pre_stop": hooks}),
            "file_mounts": some({f"/{x}": [{"files": each} for each in inline] for x in "xy"}),
        }

    def node():
        resources = some({"A": [0, 3], "it's $(A)": [1]})
        return {**own(), "resources": resources, "labels": some({"example.com/a": ["", "b"]})}

    def params():
        flags = {"num-cpus": [0, 2], "no-redirect-output": [True, False], "temp-dir": TEXTS[1:]}
        return some({**flags, "system-config": [{"a": [1, "$b"]}]})

    def counts():
        least, first, most = sorted(rng.randrange(4) for _ in range(3))
        return {"min_workers": least, **some({"initial_count": [first], "max_workers": [most]})}

    def options():
        return rng.sample(run_options, len(run_options) // 4)

    images = ["rayproject/ray:2.61.0", "example/ray"]
    groups = {
        name: {**node(), **counts(), **some({"image": images}), "start_params": params()}
        for name in rng.sample(["cpu", "gpu"], rng.randrange(3))
    }
    return ClusterConfig.from_dict(
        {
            "cluster_name": "demo",
            "provider": {"type": "fake"},
            "docker": {
                "image": rng.choice(images),
                "head_run_options": options(),
                "worker_run_options": options(),
                **some({"worker_image": images, "pull_before_run": [False]}),
            },
            "ray": {
                "head_start_params": params(),
                "worker_start_params": params(),
                **some({"port": [7000], "dashboard_port": [9000], "persist_head": [True]}),
            },
            "head": node(),
            "worker_groups": groups,
            **own(),
            **counts(),
            **some({"auth_mode": ["disabled"], "idle_timeout_minutes": [0.5, 10]}),
        }
    )


def there_and_back(config, load):
    """Loads an export, with the objects that it refers to made from the config."""
    manifest = load.export(config)
    assert "no counterpart" not in load.warnings
    spec, objects, claims = manifest["spec"], {}, {}
    for section in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        group, pod = section.get("groupName"), section["template"]["spec"]
        (container,) = pod["containers"]
        env = settings(config, f"{group}-0" if group else "head").env
        for entry in container.get("env", ()):
            if ref := entry.get("valueFrom", {}).get("secretKeyRef"):
                value = env[entry["name"]]
                assert objects.setdefault(ref["name"], {}).setdefault(ref["key"], value) == value
        for volume, at in zip(
            pod.get("volumes", ()), container.get("volumeMounts", ()), strict=True
        ):
            if claim := volume.get("persistentVolumeClaim"):
                claims[claim["claimName"]] = claim["claimName"]
            elif source := volume.get("configMap") or volume.get("secret"):
                files = mounts_of(config, group)[at["mountPath"]][1].files.values()
                keys = objects.setdefault(source.get("name") or source["secretName"], {})
                for item, file in zip(source["items"], files, strict=True):
                    assert keys.setdefault(item["key"], content_of(file)) == content_of(file)
    assert not any(secret in json.dumps(manifest) for secret in ("hunter2", *SECRETS))
    return load(manifest, provider="fake", secrets=objects, volumes=claims)


def cluster_of(config):
    """Each node's settings as a plan compares them, its files, and the groups' sizes."""
    first = initial_counts(config)
    sizes = {
        name: (*ends, first[name]) for name, ends in worker_bounds(config).items() if ends[1] != 0
    }
    sizes = {name: (x[0], None if x[1] == 2**31 - 1 else x[1], x[2]) for name, x in sizes.items()}
    found = {"sizes": sizes, "rest": (config.docker.pull_before_run, config.idle_timeout_minutes)}
    for group in (None, *sizes):
        fields = fields_of(settings(config, f"{group}-0" if group else "head"), "demo", Redactor())
        found[group] = {name: [item.digest for item in items] for name, items in fields.items()}
        found[group]["files"] = {
            target: {name: (content_of(file), file.mode) for name, file in mount.files.items()}
            for target, (_, mount) in mounts_of(config, group).items()
        }
    return found


def test_loading_an_export_gives_the_same_cluster(load):
    for seed in range(ROUNDS):
        config = random_config(random.Random(seed))
        assert cluster_of(there_and_back(config, load)) == cluster_of(config), seed


def test_run_options_are_spelled_anew_once_and_then_stay(load):
    for seed in range(ROUNDS // 2):
        loaded = there_and_back(random_config(random.Random(seed), RUN_OPTIONS), load)
        assert cluster_of(there_and_back(loaded, load)) == cluster_of(loaded), seed


def test_run_options_become_fields_of_the_pod(load):
    manifest = load.export(counted(docker={"image": "a", "run_options": RUN_OPTIONS}))
    pod = manifest["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    (container,) = pod["containers"]
    limits = {"cpu": "1500m", "memory": "2Gi", "nvidia.com/gpu": "1"}
    assert (container["resources"], container["workingDir"]) == ({"limits": limits}, "/work")
    assert container["securityContext"] == {
        "runAsUser": 1,
        "runAsGroup": 2,
        "privileged": True,
        "capabilities": {"add": ["IPC_LOCK"]},
    }
    assert [{k: v for k, v in each.items() if k != "name"} for each in pod["volumes"]] == [
        {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
        {"hostPath": {"path": "/a"}},
        {"persistentVolumeClaim": {"claimName": "data"}},
        {"emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
    ]
    assert "PersistentVolumeClaim data" in load.warnings


def test_what_has_no_counterpart_is_named_and_no_secret_is_written(load):
    config = counted(
        cluster_name="My Cluster",
        docker={"image": "a", "run_options": ["--ulimit nofile=1 -v ~/a:/b -e KEY=tiger"]},
        setup_commands=["pip install a"],
        file_mounts={"/src": "."},
        hooks={"on_ready": ["a"], "post_start": ["login --password=tiger"]},
        ray={"head_start_params": {"redis-password": "tiger"}},
        env={"USER": "tiger", "FILE": "/a/tiger"},
        secret_env=["USER"],
        worker_groups={"gpu": {"setup_commands": ["b"]}},
    )
    manifest = load.export(config)
    assert manifest["metadata"]["name"] == "my-cluster"
    assert "tiger" not in json.dumps(manifest) + load.warnings
    for name in (
        *("setup_commands", "worker_groups.gpu.setup_commands", "file_mounts['/src']", "Ulimits"),
        *("option -v", "hooks.on_ready", "hooks.post_start", "Secret my-cluster-env (KEY, USER"),
    ):
        assert name in load.warnings


def test_a_config_without_images_is_refused():
    with pytest.raises(ConfigError, match=r"docker\.image"):
        kuberay.export(ClusterConfig.local())


def test_text_stays_text_for_the_reader_of_kubernetes(load):
    texts = ["1e-3", "y", "N", "0o17", "08", "1_0", "+.5", "1e3", "~", "null", "On", "é\u2028", ""]
    env = {f"V{number}": text for number, text in enumerate(texts)} | {"Y": "x"}
    config = counted(docker={"image": "a"}, env=env, auth_mode="disabled")
    text = kuberay.export_yaml(config)
    assert yaml.safe_load(text) == kuberay.export(config)
    bare = {x.value for x in yaml.scan(text) if isinstance(x, yaml.ScalarToken) and x.plain}
    assert bare.isdisjoint({*texts, "Y"})
    assert (load(text).env, load(text).auth_mode) == (env, "disabled")
