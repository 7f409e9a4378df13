"""`shared_storage` is a volume with a variable that points into it."""

import json

import pytest

from raycluster_sdk import ConfigWarning, kuberay
from tests.support.clusters import counted


def loaded(folder, manifest, **options):
    (folder / "ray.json").write_text(json.dumps(manifest))
    return kuberay.load(folder / "ray.json", **options)


def test_a_folder_becomes_a_claim_and_comes_back(tmp_path):
    with pytest.warns(ConfigWarning, match=r"PersistentVolumeClaim demo-shared \(ReadWriteMany\)"):
        manifest = kuberay.export(counted(shared_storage="/mnt/ray/"))
    spec = manifest["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "demo-shared"}
        assert pod["containers"][0]["volumeMounts"][0]["mountPath"] == "/mnt/ray"
        assert pod["containers"][0]["env"] == [{"name": "RAY_SHARED_STORAGE", "value": "/mnt/ray"}]
    config = loaded(tmp_path, manifest, volumes={"demo-shared": "/nfs/team"})
    assert (config.shared_storage, dict(config.env)) == ("/mnt/ray", {})
    assert "-v /nfs/team:/mnt/ray" in config.docker.run_options


def test_a_mount_of_the_configs_own_is_enough(tmp_path):
    docker = {"image": "app:1", "run_options": ["-v /nfs:/data"]}
    manifest = kuberay.export(counted(docker=docker, shared_storage="/data/ray"))
    volumes = manifest["spec"]["headGroupSpec"]["template"]["spec"]["volumes"]
    assert [each["hostPath"] for each in volumes] == [{"path": "/nfs"}]
    assert loaded(tmp_path, manifest).shared_storage == "/data/ray"
