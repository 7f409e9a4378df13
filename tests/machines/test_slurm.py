"""The Slurm provider on a real Slurm, without Ray."""

import asyncio
import json
import shlex
import sys

import pytest

from raycluster_sdk import (
    ApplyError,
    ClusterBusyError,
    ConfigError,
    NodeCondition,
    NotRunningError,
)
from raycluster_sdk.testing import check_runner, check_source
from raycluster_sdk.updater.decide.resolve import Layout
from tests.files.test_job_files import PLANT
from tests.support.clusters import changed, eventually, kinds, reasons
from tests.support.real import leftovers

pytestmark = pytest.mark.sshd


async def nodes(cluster):
    return {node.name: node for node in (await cluster.status()).nodes}


async def started(cluster):
    async def check():
        found = await nodes(cluster)
        return all(x.seconds_left for x in found.values() if x.machine) and found

    return await eventually(check)


@pytest.mark.slow
async def test_the_source_and_its_runner_pass_the_kit(slurm, client, hold):
    config = slurm.config(0)
    async with client(config) as cluster:
        (await check_source(cluster.provider._source, config)).raise_for_failures()
    cluster = await hold(config, "head")
    await started(cluster)
    machine = (await cluster.provider._source.machines(config))["head"]
    (
        await check_runner(machine.connect_via(cluster.provider._connections.runner))
    ).raise_for_failures()


async def test_a_plan_submits_nothing_and_fails_where_slurm_would_refuse(slurm, client):
    assert kinds(await client(slurm.config()).plan()) == {"head": "create", "worker-0": "create"}
    assert sorted(slurm.calls()) == ["sbatch", "squeue"]
    for options, cause in (
        ({"partition": "nowhere"}, "invalid partition"),
        ({"cpus-per-task": 64}, "not available|can not be satisfied"),
        ({"no-such-option": 1}, "unrecognized option"),
    ):
        cluster = client(slurm.config(worker_groups={"worker": {"sbatch": options}}))
        for call in (cluster.plan, cluster.up):
            with pytest.raises(ConfigError, match=f"(?i)refuses the job of worker-0.*({cause})"):
                await call()
        assert not (await cluster.check()).ok
    late = await client(slurm.config(sbatch={"begin": "now+1hour"})).plan()
    assert "head and 1 more may have to wait: Slurm expects to start it at" in str(late)
    assert slurm.jobs() == {}


async def test_a_time_over_the_partitions_limit_is_refused_before_a_job_ends(slurm, client, hold):
    await hold(slurm.config(0), "head")
    jobs, cluster = slurm.jobs(), client(slurm.config(0, {"time": "2:00:01"}))
    with pytest.raises(ConfigError, match="above the 2:00:00 that partition main allows"):
        await cluster.up()
    assert "partition main allows" in str(await cluster.check())
    assert slurm.jobs() == jobs
    for options in (
        {"time": 120},
        *({"time": "9-0", "partition": x} for x in ("urgent", "main,urgent")),
    ):
        assert await client(slurm.config(0, options)).plan()


@pytest.mark.slow
async def test_a_job_over_a_limit_that_the_plan_could_not_see_is_not_waited_for(slurm, client):
    cluster = client(slurm.config(0, {"time": "3:00:00", "qos": "normal"}))
    with pytest.raises(ApplyError, match=r"head: job \d+ cannot start.*PartitionTimeLimit"):
        await cluster.up()
    await cluster.down()
    assert slurm.jobs() == {}


async def test_a_queued_head_is_pending_and_down_cancels_this_clusters_jobs_alone(
    slurm, client, hold
):
    odd = "it's; $(touch ~/ran) `x`\n#SBATCH --hold"
    config = slurm.config(
        sbatch={"hold": True, "comment": odd}, cluster_name="a b", update={"acquire_timeout_s": 1}
    )
    await hold(changed(config, cluster_name="a"), "head")
    slurm.run("sbatch --hold --job-name=ray --wrap true")
    others = slurm.jobs()
    with pytest.raises(ApplyError, match=r"head: no machine came.*pending \(JobHeldUser\)"):
        await client(config).up()
    cluster, ours = client(config), slurm.jobs().items() - others.items()
    slurm.calls()
    found = await nodes(cluster)
    assert slurm.calls() == ["squeue"]
    assert {(x.state, x.detail) for x in found.values()} == {(NodeCondition.PENDING, "JobHeldUser")}
    assert {x.machine for x in found.values()} == {f"job {number}" for _, number in ours}
    assert slurm.run(f"squeue -h -j {min(ours)[1]} -o %k") == odd
    with pytest.raises(NotRunningError, match="still pending"):
        await cluster.run("true")
    assert set(kinds(await cluster.plan()).values()) == {"create"}
    longer = changed(config, provider={"sbatch": {"time": "40:00"}})
    assert set(kinds(await cluster.plan(longer)).values()) == {"replace"}
    await cluster.down()
    assert slurm.jobs() == others
    assert not slurm.login.path("~/ran").exists()


@pytest.mark.slow
async def test_commands_share_one_srun_and_a_lost_job_has_its_cause(slurm, hold):
    names = ("head", "worker-0", "worker-1")
    groups = {"worker": {"sbatch": {"nodelist": "host2", "cpus-per-task": 2}}}
    config = slurm.config(2, head={"sbatch": {"nodelist": "host1"}}, worker_groups=groups)
    cluster = await hold(config, *names)
    found = await started(cluster)
    assert 1700 < found["head"].seconds_left <= 1800
    assert "left" in str(await cluster.status())
    assert slurm.calls().count("srun") == 3
    # A step's end would kill this.
    await cluster.run("setsid sleep 777 >/dev/null 2>&1 &")
    await cluster.close()
    for _ in range(5):
        assert (await cluster.run("hostname")).stdout == "host1\n"
    assert slurm.calls().count("srun") == 1
    assert "sleep 777" in slurm.rack[1].processes().values()

    async def cause(name, word):
        return word in (await nodes(cluster))[name].detail

    slurm.run(f"scancel {found['worker-0'].machine.split()[1]}")
    await eventually(lambda: cause("worker-0", "CANCELLED"))
    slurm.run("sbatch -p urgent -w host2 -c 4 --wrap true -o /dev/null")
    await eventually(lambda: cause("worker-1", "PREEMPTED"))
    plan = await cluster.plan()
    assert kinds(plan) == {"head": "create", "worker-0": "replace", "worker-1": "replace"}
    assert "it was preempted" in reasons(plan, "worker-1")[0]

    slurm.login.run(f"scontrol suspend {found['head'].machine.split()[1]}", "root")
    assert await cause("head", "suspended")
    await cluster.down()
    assert [name for name in slurm.jobs() if name.startswith("ray:")] == []
    assert not slurm.login.path("~/.local").exists()


@pytest.mark.slow
async def test_a_caller_inside_a_job_submits_from_there(slurm, client):
    config = changed(slurm.config(0, sbatch={"mem": "700M"}), provider={"login": None})
    program = (
        "import asyncio, json, sys; from raycluster_sdk import *\n"
        "async def main():\n"
        "    async with Cluster(ClusterConfig.from_dict(json.loads(sys.argv[1]))) as cluster:\n"
        "        await cluster.up()\n"
        "asyncio.run(main())"
    )
    note = (
        "echo $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE ${CUDA_VISIBLE_DEVICES:-none} >~/seen; false"
    )
    data = json.dumps({**config.to_dict(), "auth": {}, "setup_commands": [note]})
    slurm.install_library()
    inner = shlex.join([sys.executable, "-c", program, data])
    said = await asyncio.to_thread(
        slurm.run,
        "PYTHONPATH=~/library SBATCH_PARTITION=nowhere SQUEUE_STATES=F"
        f" srun -c 3 --gres=gpu:1 --mem-per-cpu=100 {inner} 2>&1; :",
    )
    assert "setup failed" in said
    assert slurm.run("cat ~/seen") == "1 700 none"
    # The job has outlived the caller's, and a client from outside finds it.
    assert len(slurm.jobs()) == 1
    await client(slurm.config(0)).down()
    assert slurm.jobs() == {}


@pytest.mark.slow
async def test_the_lock_is_shared_through_the_home_and_expires(slurm, client):
    config = slurm.config(0, update={"lock_timeout_s": 0})
    cluster, held = client(config), asyncio.Event()
    await cluster.__aenter__()
    task = asyncio.create_task(cluster.provider.hold(Layout(config).spec("head"), "ann", held.set))
    await held.wait()
    (lock,) = slurm.login.path("~/.local/state/raycluster_sdk").iterdir()
    with pytest.raises(ClusterBusyError, match="ann"):
        await client(config).down()
    task.cancel()
    await asyncio.wait([task])
    folder = "~/.local/state/raycluster_sdk"
    slurm.run(f"mkdir -p {folder}; cd {folder}; ln -s 'x bob' {lock.name}")
    with pytest.raises(ClusterBusyError, match="bob"):
        await client(config).down()
    slurm.run(f"touch -h -d '1 minute ago' {folder}/{lock.name}")
    await client(config).down()
    await eventually(lambda: not [x for x in leftovers(slurm.login) if ".local" in x], 5)


@pytest.mark.slow
async def test_a_job_that_ends_keeps_what_was_written_in_a_working_dir(slurm, hold):
    cluster = await hold(slurm.config(0), "head")
    found = await started(cluster)
    await cluster.run(f'mkdir -p "$RAYCLUSTER_NODE"{PLANT}')
    slurm.run(f"scancel {found['head'].machine.split()[1]}")

    async def kept():
        return slurm.run("cat .local/share/raycluster_sdk/kept/*/head/*/working_dir/* || :")

    assert await eventually(kept) == "model"
