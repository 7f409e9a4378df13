"""Finding the resource to load, and putting the parts of the translation together."""

from __future__ import annotations

from raycluster_sdk.config import scalars
from raycluster_sdk.config.findings import Invalid
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.kuberay.cluster import Translation
from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.job_spec import JobSpec, read_job
from raycluster_sdk.kuberay.manifest import Manifest

# Reaching a cluster takes no image, but a config for one engine must name one.
_NO_IMAGE = "localhost/the-image-is-not-in-this-manifest"


def load_cluster(manifest: Manifest, name: str | None) -> ClusterConfig:
    with manifest.read():
        clusters, jobs = manifest.resources("RayCluster"), manifest.resources("RayJob")
        services = manifest.resources("RayService")
        names = [each.child("metadata").child("name").value for each in services]
        if services and (not clusters or name in names):
            resource, name = manifest.choose(services, _checked(name))
            cluster, spec = Translation(manifest, name), resource["spec"]["rayClusterConfig"]
            cluster.read(spec, resource["metadata"]["annotations"])
            cluster.read_service(resource["spec"])
        elif clusters or not jobs:
            for each in services:
                each.warn("ignored beside a RayCluster; pass its name as name= to load it")
            resource, name = manifest.choose(_found(manifest, "RayCluster"), _checked(name))
            cluster = Translation(manifest, name)
            cluster.read(resource["spec"], resource["metadata"]["annotations"])
            spec = resource["spec"]
        else:
            resource, name = manifest.choose(jobs, _checked(name))
            resource["spec"].accept("*")
            resource.warn("only this RayJob's cluster is loaded; kuberay.load_job runs its job")
            cluster = _own_cluster(manifest, resource, name)
            spec = resource["spec"]["rayClusterSpec"]
        if cluster.autoscales:
            spec["enableInTreeAutoscaling"].warn(
                "the cluster follows demand only inside `async with cluster.autoscale()`"
            )
        cluster.assemble()
    return cluster.finish()


def load_job(manifest: Manifest, name: str | None) -> tuple[ClusterConfig, JobSpec]:
    with manifest.read():
        resource, name = manifest.choose(_found(manifest, "RayJob"), _checked(name))
        spec = resource["spec"].required()
        if selector := spec["clusterSelector"]:
            spec.ignore("rayClusterSpec")
            cluster = _selected(manifest, selector)
        else:
            cluster = _own_cluster(manifest, resource, name)
        job = read_job(spec, name, cluster, selects=bool(selector))
        if not selector:
            cluster.assemble()
    return cluster.finish(), job


def _checked(name: object) -> str | None:
    try:
        return None if name is None else scalars.text(name)
    except Invalid as invalid:
        raise Invalid([invalid.findings[0].under("name")]) from None


def _found(manifest: Manifest, kind: str) -> list[Field]:
    if found := manifest.resources(kind):
        return found
    if written := manifest.misspelt(kind):
        raise Invalid([written.finding(f"unknown kind; did you mean {kind!r}?")])
    remedy = "a config of this library is read by ClusterConfig.from_yaml"
    if manifest.resources("RayCluster"):
        remedy = "its RayCluster is read by kuberay.load"
    elif manifest.resources("RayService"):
        remedy = "its RayService is read by kuberay.load"
    raise Invalid(f"the file has no {kind}; {remedy}")


def _own_cluster(manifest: Manifest, job: Field, name: str) -> Translation:
    # The suffix keeps it apart from a RayCluster of the same name, as the operator's does.
    cluster = Translation(manifest, f"{name}-job")
    cluster.read(job["spec"]["rayClusterSpec"], job["metadata"]["annotations"])
    return cluster


def _selected(manifest: Manifest, selector: Field) -> Translation:
    """A config that leads to a running cluster, and says nothing else about it."""
    cluster = Translation(manifest, selector["ray.io/cluster"].required().text())
    if manifest.on_one_engine:
        cluster.data["docker"] = {"image": _NO_IMAGE}
    lists = (manifest.provider.get(key) for key in ("worker_ips", "hosts"))
    hosts = (host for each in lists if isinstance(each, list) for host in each)
    groups = (host.get("group") for host in hosts if isinstance(host, dict))
    cluster.data["worker_groups"] = {
        name: {} for name in groups if isinstance(name, str) and name != "head"
    }
    return cluster
