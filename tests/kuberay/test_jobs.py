"""RayJobs, on the fake."""

import asyncio
import base64
import inspect

import pytest

from raycluster_sdk import (
    CommandError,
    ConfigError,
    DeadlineError,
    FakeProvider,
    JobStatus,
    NotRunningError,
    RayClusterError,
    blocking,
    kuberay,
)
from raycluster_sdk.events import ApplyStarted, Scaled
from raycluster_sdk.fake.ray import FakeApi
from tests.kuberay.manifests import cluster_spec, group, held, mounting, ray_cluster, ray_job, role
from tests.support.clusters import eventually, hosts, node_ids


@pytest.fixture
def requests(monkeypatch):
    """What Ray was asked to run."""
    seen, submit = [], FakeApi.submit

    def record(self, request):
        seen.append(request)
        return submit(self, request)

    monkeypatch.setattr(FakeApi, "submit", record)
    return seen


async def test_the_job_is_sent_as_written(load, fake, requests):
    fake.on_job("python job.py", logs="done\n")
    manifest = ray_job(
        jobId="mine",
        runtimeEnvYAML="pip: [a==1.10]\nenv_vars: {N: 1, ON: true}\nconfig: {eager_install: false}",
        metadata={"team": "a"},
        entrypointNumCpus=0.5,
        entrypointResources='{"A": 1}',
        rayClusterSpec=cluster_spec(role(section={"resources": {"A": 1}})),
    )
    result = await load.job(manifest).run(provider=fake)
    assert (result.ok, result.id, result.logs, load.warnings) == (True, "mine", "done\n", "")
    (request,) = requests
    assert request.runtime_env == {
        "pip": ["a==1.10"],
        "env_vars": {"N": "1", "ON": "true"},
        "config": {"eager_install": False},
    }
    assert (request.metadata["team"], request.num_cpus, request.resources) == ("a", 0.5, {"A": 1})


async def test_the_older_form_of_the_runtime_environment(load, fake, requests):
    fake.on_job("*")
    encoded = base64.b64encode(b'{"env_vars": {"A": "b"}}').decode()
    await load.job(ray_job(runtimeEnv=encoded)).run(provider=fake)
    assert requests[0].runtime_env == {"env_vars": {"A": "b"}}


@pytest.mark.parametrize("shutdown", [True, False])
@pytest.mark.parametrize(("exit_code", "clusters"), [(0, 1), (3, 3)])
async def test_each_attempt_gets_a_new_cluster(
    shutdown, exit_code, clusters, load, fake, connect, requests
):
    fake.on_job("*", exit_code=exit_code)
    job = load.job(ray_job(backoffLimit=2, shutdownAfterJobFinishes=shutdown))
    events = []
    result = await job.run(provider=fake, on_event=events.append)
    assert (result.exit_code, result.id) == (exit_code, requests[-1].id)
    kinds = [x.kind for e in events if isinstance(e, ApplyStarted) for x in e.plan.actions]
    assert kinds.count("create") == len({request.id for request in requests}) == clusters
    assert bool(await node_ids(connect(job.config))) != shutdown


async def test_a_cluster_that_was_there_stays(load, fake, running, requests):
    fake.on_job("*", exit_code=1)
    job = load.job(ray_job(jobId="mine", backoffLimit=1, shutdownAfterJobFinishes=True))
    cluster = await running(job.config)
    before = await node_ids(cluster)
    assert not (await job.run(provider=fake)).ok
    assert [request.id for request in requests] == ["mine", "mine-2"]
    assert await node_ids(cluster) == before


async def test_the_deadline_stops_the_job_and_is_not_tried_again(load, fake, connect):
    fake.on_job("*", seconds=60)
    job = load.job(ray_job(activeDeadlineSeconds=1, backoffLimit=3))
    with pytest.raises(DeadlineError, match="activeDeadlineSeconds"):
        await job.run(provider=fake)
    assert [await each.status() for each in await connect(job.config).jobs()] == [JobStatus.STOPPED]


async def test_cancelling_takes_the_cluster_down(load, fake, connect, requests):
    fake.on_job("*", seconds=60)
    job = load.job(ray_job(shutdownAfterJobFinishes=True))
    task = asyncio.create_task(job.run(provider=fake))
    await eventually(lambda: requests, 5)
    task.cancel()
    await asyncio.wait([task])
    assert await node_ids(connect(job.config)) == {}


async def test_the_cluster_follows_demand_while_the_job_runs(load, fake, requests):
    fake.on_job("*", seconds=60)
    groups = [group(section={"replicas": 0, "minReplicas": 0})]
    job = load.job(
        ray_job(rayClusterSpec=cluster_spec(groups=groups, enableInTreeAutoscaling=True))
    )
    events = []
    task = asyncio.create_task(job.run(provider=fake, on_event=events.append))
    await eventually(lambda: requests, 5)
    fake.set_demand([{"CPU": 4}] * 2)
    await eventually(lambda: any(isinstance(event, Scaled) for event in events))
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    "provider",
    ["fake", {"type": "fake", "head_ip": "h", "worker_ips": [{"host": "a", "group": "small"}]}],
)
async def test_a_selected_cluster_is_neither_changed_nor_deleted(provider, load, fake, running):
    fake.on_job("*")
    selecting = ray_job(clusterSelector={"ray.io/cluster": "big"}, shutdownAfterJobFinishes=True)
    job = load.job(selecting, provider=provider)
    with pytest.raises(NotRunningError, match="big"):
        await job.run(provider=fake)
    cluster = await running(load(ray_cluster(name="big", groups=[group()]), provider=provider))
    before = await node_ids(cluster)
    assert (await job.run(provider=fake)).ok
    assert await node_ids(cluster) == before


async def test_a_submitter_runs_on_the_head_with_its_files(load, fake):
    fake.on_job("*")
    keys = mounting("/code", {"configMap": {"name": "c"}}, command=["sh", "/code/submit", "a b"])
    manifest = ray_job(submitterPodTemplate=role(**keys)["template"], entrypoint=None)
    job = load.job(manifest, held("ConfigMap", "c", data={"submit": "true"}))
    assert list(job.config.file_mounts["/code"].files) == ["submit"]
    fake.on_command("sh /code/submit 'a b'", exit_code=4)
    with pytest.raises(CommandError):
        await job.run(provider=fake)
    fake.on_command("sh /code/submit 'a b'")
    assert (await job.run(provider=fake)).ok


@pytest.mark.parametrize(
    ("entrypoint", "warns"),
    [("a && b", True), ("a\nb", True), ("a $B", True), ("a \\\n b", False), ('a "b;\nc"', False)],
)
def test_an_entrypoint_that_the_operator_would_split_gets_a_warning(entrypoint, warns, load):
    load.job(ray_job(entrypoint=entrypoint))
    assert ("all of it runs as the job" in load.warnings) == warns


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"entrypoint": " "}, "required"),
        ({"submissionMode": "InteractiveMode"}, "no job to run"),
        ({"ttlSecondsAfterFinished": 5}, "without shutdownAfterJobFinishes"),
        ({"clusterSelector": {"ray.io/cluster": "a"}, "backoffLimit": 1}, "clusterSelector"),
        ({"runtimeEnvYAML": "- a"}, "one mapping"),
        ({"entrypointResources": '{"A": "b"}'}, "amounts"),
        ({"jobId": "a/b"}, "letters"),
        ({"rayClusterSpec": None}, "required"),
    ],
)
def test_one_mistake_gives_one_problem(spec, words, load):
    (problem,) = load.refusal(ray_job(**spec)).problems
    assert words in problem.message


def test_the_blocking_form(load, fake):
    fake.on_job("*", logs="done")
    events = []
    job = blocking.kuberay.load_job(load.write(ray_job()), "other")
    assert job.run(provider=fake, on_event=events.append).logs == "done"
    assert {event.cluster for event in events} == {"other-job"}
    assert blocking.kuberay.__all__ == kuberay.__all__
    assert inspect.signature(blocking.kuberay.load_job) == inspect.signature(kuberay.load_job)
    assert inspect.signature(blocking.kuberay.RayJob.run) == inspect.signature(kuberay.RayJob.run)


@pytest.mark.parametrize("provider", ["fake", {"type": "fake"}, FakeProvider])
async def test_run_takes_only_a_provider_object(load, provider):
    with pytest.raises(ConfigError, match="provider takes a Provider object"):
        await load.job(ray_job()).run(provider=provider)


async def test_the_fake_hides_secrets_in_what_has_no_script(running):
    cluster = await running(hosts("", env={"HF_TOKEN": "tiger-lily"}))
    for call in (cluster.submit, cluster.run):
        with pytest.raises(RayClusterError, match=r"script for: go <hidden> <hidden>$"):
            await call("go tiger-lily zebra-fish", env={"API_KEY": "zebra-fish"})


async def test_the_fake_matches_a_list_as_it_would_be_typed(running, fake):
    cluster = await running(hosts(""))
    for code, pattern in enumerate(("python *", "python train.py 'a b'", "'python' *")):
        fake.on_job(pattern, exit_code=code)
        job = await cluster.submit(["python", "train.py", "a b"])
        assert (await job.wait()).exit_code == code
