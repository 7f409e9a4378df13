"""Short ways to write manifests."""

import warnings

import pytest
import yaml

from raycluster_sdk import ConfigError, kuberay
from raycluster_sdk.updater.decide.resolve import Layout

IMAGE = "example/ray:1"

PLAIN = """\
apiVersion: ray.io/v1alpha1
kind: RayCluster
metadata: {name: demo}
spec:
  headGroupSpec:
    template:
      spec:
        nodeSelector: {pool: "${UNUSED}"}
        containers:
        - image: ${REGISTRY}/ray:1
          env:
          - {name: A, valueFrom: {secretKeyRef: {name: keys, key: a}}}
          - {name: B, valueFrom: {secretKeyRef: {name: keys, key: b}}}
          - {name: C, value: $BUCKET}
          - {name: D, value: "/opt:$PATH"}
          volumeMounts:
          - {name: data, mountPath: /data}
          - {name: code, mountPath: /code}
        volumes:
        - {name: data, persistentVolumeClaim: {claimName: shared}}
        - {name: code, configMap: {name: scripts, defaultMode: 0755}}
"""


def role(pod=None, params=None, section=None, **container):
    containers = [{"name": "ray", "image": IMAGE, **container}]
    template = {"spec": {"containers": containers, **(pod or {})}}
    return {"rayStartParams": params or {}, "template": template, **(section or {})}


def group(name="small", section=None, **keys):
    counts = {"groupName": name, "replicas": 1, "minReplicas": 1, "maxReplicas": 1}
    return role(section={**counts, **(section or {})}, **keys)


def cluster_spec(head=None, groups=(), **spec):
    return {"headGroupSpec": head or role(), "workerGroupSpecs": list(groups), **spec}


def resource(kind, name, spec, annotations=None):
    metadata = {"name": name, **({"annotations": annotations} if annotations else {})}
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def ray_cluster(head=None, groups=(), name="demo", annotations=None, **spec):
    return resource("RayCluster", name, cluster_spec(head, groups, **spec), annotations)


def ray_job(name="demo", **spec):
    own = {} if "clusterSelector" in spec else {"rayClusterSpec": cluster_spec()}
    return resource("RayJob", name, {"entrypoint": "python job.py", **own, **spec})


def held(kind, name, **parts):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **parts}


def mounting(path, source, mount=None, **container):
    """The keys of a role with one volume."""
    mounts = [{"name": "v", "mountPath": path, **(mount or {})}]
    return {"pod": {"volumes": [{"name": "v", **source}]}, "volumeMounts": mounts, **container}


def from_secret(variable, name, key):
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def from_field(variable, path):
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def settings(config, node="head"):
    return Layout(config).spec(node).settings


class Loader:
    """Writes documents to a file and loads it. `warnings` is the text of the last call's."""

    def __init__(self, folder):
        self.path = folder / "manifest.yaml"
        self.warnings = ""

    def write(self, *documents):
        text = documents[0] if isinstance(documents[0], str) else yaml.safe_dump_all(documents)
        self.path.write_text(text, encoding="utf-8")
        return self.path

    def call(self, function, *args, **keys):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(*args, **keys)
        self.warnings = "\n".join(str(each.message) for each in caught)
        return result

    def __call__(self, *documents, **arguments):
        return self.call(kuberay.load, self.write(*documents), **arguments)

    def job(self, *documents, **arguments):
        return self.call(kuberay.load_job, self.write(*documents), **arguments)

    def export(self, config):
        return self.call(kuberay.export, config)

    def refusal(self, *documents, **arguments):
        is_job = any(isinstance(each, dict) and each["kind"] == "RayJob" for each in documents)
        with pytest.raises(ConfigError) as caught:
            (self.job if is_job else self)(*documents, **arguments)
        return caught.value
