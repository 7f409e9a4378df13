"""Manifests on a real engine and on SSH hosts, with real Ray."""

import asyncio
import shlex

import pytest

from raycluster_sdk import Cluster, DeadlineError, JobStatus, blocking
from raycluster_sdk.events import ApplyStarted
from tests.kuberay.manifests import (
    cluster_spec,
    from_field,
    from_secret,
    group,
    held,
    ray_cluster,
    ray_job,
    role,
)
from tests.support.clusters import kinds, node_ids
from tests.support.rack import SMALL_NODE
from tests.support.real import engine_leftovers, local_docker, taken_down

pytestmark = pytest.mark.ray

ENGINE = {"type": "docker", "internal_network": True}
SECRETS = {"keys": {"word": "tiger"}}
JOB = """
import os, ray

@ray.remote(resources={"small": 1})
def on_worker():
    return [os.environ[name] for name in ("IMAGE_TAG", "ORIGIN")] + [open("/keys/word").read()]

print("worker has", *ray.get(on_worker.remote()), "and the driver", os.environ["ORIGIN"])
"""
CODE = held("ConfigMap", "code", data={"job.py": JOB})


def nodes(images, worker_image, worker_args):
    """A head whose command comes before Ray's, and a worker that starts Ray itself.

    Without `worker_args` neither has a command, so that a start which times out is tried again.
    """
    folders = [shlex.split(option)[1].partition(":")[0] for option in images.run_options]
    volumes = {folder: {"hostPath": {"path": folder}} for folder in folders}
    volumes |= {
        "/code": {"configMap": {"name": "code"}},
        "/keys": {"secret": {"secretName": "keys", "defaultMode": 0o400}},
        "/scratch": {"emptyDir": {}},
    }
    mounts = [
        {"name": f"v{n}", "mountPath": path, "readOnly": path != "/scratch"}
        for n, path in enumerate(volumes)
    ]
    mounts.append({"name": f"v{len(folders)}", "mountPath": "/etc/one.py", "subPath": "job.py"})
    common = {
        "pod": {"volumes": [{"name": f"v{n}", **x} for n, x in enumerate(volumes.values())]},
        "params": {flag: str(value) for flag, value in SMALL_NODE.items()},
        "volumeMounts": mounts,
        "resources": {"limits": {"cpu": "64", "memory": "4Gi"}},
        "env": [from_field("POD_IP", "status.podIP"), from_secret("WORD", "keys", "word")],
    }
    head = role(**common, image=images.v1, command=["export", "ORIGIN=prefix"])
    common["params"] = {**common["params"], "resources": '"{\\"small\\": 1}"'}
    worker = group(
        **common,
        image=worker_image,
        command=["bash", "-c"],
        args=[f"export ORIGIN=own; {worker_args}"],
        securityContext={"capabilities": {"drop": ["ALL"]}},
        lifecycle={
            "postStart": {"exec": {"command": ["sh", "-c", "echo $POD_IP >/scratch/$IMAGE_TAG"]}},
            "preStop": {"exec": {"command": ["sh", "-c", "ray stop"]}},
        },
    )
    if worker_args:
        worker["template"]["metadata"] = {"annotations": {"ray.io/overwrite-container-cmd": "true"}}
    for node, origin in () if worker_args else ((head, "prefix"), (worker, "own")):
        (container,) = node["template"]["spec"]["containers"]
        env = [*container["env"], {"name": "ORIGIN", "value": origin}]
        container.update(command=None, args=None, env=env)
    return head, [worker]


async def rolls_to_a_new_image(load, images, name, provider, worker_args=None):
    def config(image):
        manifest = ray_cluster(
            *nodes(images, image, worker_args), name=name, authOptions={"mode": "token"}
        )
        return load(manifest, CODE, provider=provider, secrets=SECRETS)

    async with taken_down(config(images.v1)) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        head, worker = before
        assert not await cluster.plan(config(images.v1))
        check = "[[ $(</scratch/$IMAGE_TAG) == $RAY_NODE_IP ]] && head -c9 /etc/one.py; echo $WORD"
        assert (await cluster.run(check, worker)).stdout == "\nimport otiger\n"

        result = await cluster.up(config(images.nonroot))
        assert kinds(result.plan) == {worker: "replace"}
        assert (await node_ids(cluster))[head] == before[head]
        assert not await cluster.plan()
        selecting = ray_job(
            clusterSelector={"ray.io/cluster": name}, entrypoint="python /code/job.py"
        )
        result = await load.job(selecting, provider=provider).run()
        assert "worker has nonroot own tiger and the driver prefix" in result.logs


def job_of_its_own(images, name, worker_args="$KUBERAY_GEN_RAY_START_CMD", **spec):
    spec["rayClusterSpec"] = cluster_spec(*nodes(images, images.v2, worker_args))
    return ray_job(name, shutdownAfterJobFinishes=True, **spec)


def on_hosts(rack):
    login = {"ssh_user": rack.user, "ssh_private_key": rack.key}
    head, worker = ({"host": host.ip, **login} for host in rack.hosts[:2])
    return {"head_ip": head, "worker_ips": [{**worker, "group": "small"}]}


@pytest.mark.slow
async def test_a_cluster_on_the_engine(load, images):
    await rolls_to_a_new_image(load, images, name := f"{images.repository}-kuberay", ENGINE)
    assert engine_leftovers(local_docker, name) == []


@pytest.mark.slow
async def test_a_cluster_on_hosts(load, docker_rack):
    provider, command = on_hosts(docker_rack), "$KUBERAY_GEN_RAY_START_CMD"
    await rolls_to_a_new_image(load, docker_rack.images, "demo", provider, command)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::raycluster_sdk.errors.ConfigWarning")
async def test_a_job_with_a_submitter_on_the_engine(load, images):
    submit = (
        "ray job submit --address http://$RAY_DASHBOARD_ADDRESS"
        " --submission-id $RAY_JOB_SUBMISSION_ID -- python $SCRIPT"
    )
    env = [{"name": "SCRIPT", "value": "/code/job.py"}]
    manifest = job_of_its_own(
        images,
        f"{images.repository}-kuberay",
        # A command that starts Ray in the background, and then keeps its container alive.
        "${KUBERAY_GEN_RAY_START_CMD% --block} && sleep infinity",
        submitterPodTemplate=role(command=["sh", "-c", submit], env=env)["template"],
    )
    job = blocking.kuberay.load_job(load.write(manifest, CODE), provider=ENGINE, secrets=SECRETS)
    result = await asyncio.to_thread(job.run)
    assert "worker has v2 own tiger" in result.logs
    assert engine_leftovers(local_docker, job.config.cluster_name) == []


@pytest.mark.slow
async def test_a_job_with_a_folder_of_the_head_on_hosts(load, docker_rack):
    manifest = job_of_its_own(
        docker_rack.images,
        "demo",
        entrypoint="python job.py",
        runtimeEnvYAML="working_dir: /code\nenv_vars: {ORIGIN: job}",
        entrypointNumCpus=0.5,
    )
    job = load.job(manifest, CODE, provider=on_hosts(docker_rack), secrets=SECRETS)
    result = await job.run()
    assert "worker has v2 job tiger and the driver job" in result.logs
    async with Cluster(job.config) as cluster:
        assert await node_ids(cluster) == {}
    assert engine_leftovers(lambda line: docker_rack[0].run(f"docker {line}"), "demo-job") == []


@pytest.mark.slow
async def test_a_failed_job_gets_a_new_cluster_and_a_late_one_is_stopped(load, images):
    name, events = f"{images.repository}-kuberay", []
    manifest = job_of_its_own(images, name, None, entrypoint="exit 3", backoffLimit=1)
    manifest["spec"]["shutdownAfterJobFinishes"] = False
    job = load.job(manifest, CODE, provider=ENGINE, secrets=SECRETS)
    async with taken_down(job.config) as cluster:
        assert (await job.run(on_event=events.append)).exit_code == 3
        applied = [set(kinds(e.plan).values()) for e in events if isinstance(e, ApplyStarted)]
        assert applied == [{"create"}, {"remove"}, {"create"}]

        late = ray_job(
            clusterSelector={"ray.io/cluster": job.config.cluster_name},
            entrypoint="sleep 1000",
            jobId="late",
            activeDeadlineSeconds=20,
        )
        with pytest.raises(DeadlineError, match="late had not ended"):
            await load.job(late, provider=ENGINE).run()
        ends = {each.id: await each.status() for each in await cluster.jobs()}
        assert (ends.pop("late"), *ends.values()) == (JobStatus.STOPPED, JobStatus.FAILED)
    assert engine_leftovers(local_docker, job.config.cluster_name) == []
