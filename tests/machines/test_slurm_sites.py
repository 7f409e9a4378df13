"""Slurm as sites set it up, and as it fails. On a real Slurm, with real Ray where marked."""

import asyncio
import shlex

import pytest

from raycluster_sdk import ConfigError, NodeCondition
from raycluster_sdk.events import ApplyFinished, Notice
from tests.machines.test_slurm import nodes, started
from tests.support.clusters import changed, eventually, kinds, reasons
from tests.support.real import raylets

pytestmark = pytest.mark.sshd
SIZE = {"mem": "2G"}
ON_A_GPU = """
import os, ray
print("saw", ray.get(ray.remote(num_gpus=2)(lambda: os.environ["HIP_VISIBLE_DEVICES"]).remote()))
"""


def site(**options):
    return pytest.mark.parametrize("slurm", [options], indirect=True, ids=[""])


def write(host, path, text, user="ops"):
    host.run(f"printf '%s\\n' {shlex.quote(text)} >{path}", user)


def hide_commands(slurm):
    """Leaves them in /opt/slurm, with a slurm.conf that only SLURM_CONF leads to."""
    slurm.login.run(
        "set -e; mkdir /var/tmp/bin; cd /usr/bin; rm /usr/local/bin/s{queue,run,batch}\n"
        "for x in s{queue,run,batch,info,cancel,control}; do\n"
        "  cp $x /var/tmp/bin; mount --bind /dev/null $x\n"
        "done",
        "root",
    )


async def test_commands_functions_and_defaults_come_from_the_login_shell(slurm, client, hold):
    hide_commands(slurm)
    cluster = client(slurm.config(0))
    with pytest.raises(ConfigError, match="no squeue on its PATH, even in a login shell"):
        await cluster.plan()
    profile = """
    [ "$(hostname)" = host0 ] || return 0
    echo Welcome; read -r answer; echo >>~/logins
    export PATH=/var/tmp/bin:$PATH SBATCH_PARTITION=urgent SBATCH_ARRAY_INX=1-3 TMOUT=1
    module() { echo "it's $* for ${SLURM_JOB_PARTITION}"; }
    export -f module
    """
    write(slurm.login, "~/.profile", profile)
    assert kinds(await cluster.plan()) == {"head": "create"}
    cluster = await hold(slurm.config(0), "head")
    await started(cluster)
    assert (await cluster.run("sleep 1.5; module load")).stdout == "it's load for urgent\n"
    assert slurm.run("/var/tmp/bin/squeue -h -o %K; wc -l <~/logins").split() == ["N/A", "2"]
    await cluster.down()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "file", "text"),
    [
        ("zsh", ".zprofile", "path=(/var/tmp/bin $path)"),
        ("tcsh", ".login", "setenv PATH /var/tmp/bin:$PATH"),
        ("bash", ".bash_profile", "[[ $- == *i* ]] && PATH=$PATH:/var/tmp/bin"),
        ("bash", ".profile", "PATH=$PATH:/var/tmp/bin; case $- in *i*) exec zsh -f; esac"),
    ],
)
async def test_other_login_shells(slurm, client, shell, file, text):
    hide_commands(slurm)
    slurm.login.run(f"sed -i '/^ops:/s|:[^:]*$|:/bin/{shell}|' /etc/passwd", "root")
    write(slurm.login, f"~/{file}", text)
    assert kinds(await client(slurm.config(0)).plan()) == {"head": "create"}


async def test_drained_nodes_mean_waiting_and_an_impossible_job_is_still_refused(slurm, client):
    slurm.login.run("scontrol update NodeName=host2 State=DRAIN Reason=repair", "root")
    plan = await client(slurm.config(0, {"nodelist": "host2", "gres": "gpu:2"})).plan()
    assert "may have to wait: the nodes that fit it are out of service (drained)" in str(plan)
    slurm.login.run("scontrol update NodeName=host1 State=DOWN Reason=repair", "root")
    assert "out of service (down, drained)" in str(await client(slurm.config(0)).plan())
    for options in ({"gres": "gpu:3"}, {"mem": "9G"}, {"cpus-per-task": 5}):
        with pytest.raises(ConfigError, match="Requested node configuration is not available"):
            await client(slurm.config(0, options)).plan()


@pytest.mark.slow
@site(two_clusters=True)
async def test_another_cluster_of_the_site(slurm, client, hold):
    here = await hold(slurm.config(0), "head")
    await started(here)
    with pytest.raises(ConfigError, match="No cluster 'nowhere' known"):
        await client(slurm.config(0, {"clusters": "nowhere"})).up()
    config = slurm.config(0, {"clusters": "other"})
    assert "job 1 (it was submitted with other sbatch options)" in str(await client(config).plan())
    await client(config).down()
    assert slurm.jobs() == {}

    # The login shell's default counts, and a job stays ours when that changes.
    write(slurm.login, "~/.profile", "export SLURM_CLUSTERS=other")
    there = await hold(slurm.config(0), "head")
    assert (await started(there))["head"].machine.endswith(" on other")
    slurm.run("rm ~/.profile")
    later = client(slurm.config(0))
    assert (await later.run("hostname")).stdout == "host2\n"
    await later.down()
    assert slurm.run("squeue -M all -h -o %j | grep ray:; :") == ""


@pytest.mark.slow
@site(two_clusters=True, patience=5)
async def test_a_job_is_followed_through_a_federation(slurm, client, hold):
    slurm.federate()
    slurm.login.run("scontrol update NodeName=host1 State=DRAIN Reason=repair", "root")
    cluster = await hold(slurm.config(0), "head")
    assert (await started(cluster))["head"].machine.endswith(" on other")
    assert (await cluster.run("hostname")).stdout == "host2\n"
    slurm.login.run("kill $(cat /run/slurmctld-other.pid)", "root")

    async def is_unseen():
        return "does not answer" in (await nodes(client(slurm.config(0))))["head"].detail

    await eventually(is_unseen, 20)
    slurm.login.run("slurmctld -f /etc/slurm/other.conf", "root")
    await eventually(lambda: "RUNNING" in slurm.run("squeue --sibling -h -o %T"))
    await client(slurm.config(0)).down()
    assert "RUNNING" not in slurm.run("squeue --sibling -h -o %T")


@pytest.mark.ray
@pytest.mark.slow
@site(aliases=True)
async def test_aliases_gpus_memory_and_a_preemptions_grace_time(slurm, client):
    spare = {"partition": "spare", "gres": "gpu:2", "nodelist": "node2", "cpus-per-task": 2}
    config = slurm.config(
        head={"sbatch": {**SIZE, "nodelist": "node1"}}, worker_groups={"worker": {"sbatch": spare}}
    )
    cluster = client(config)
    await cluster.up()
    head, worker = (await nodes(cluster)).values()
    assert (head.address, worker.address) == (slurm.rack[1].ip, slurm.rack[2].ip)
    memory = worker.resources["memory"] + worker.resources["object_store_memory"]
    assert memory == pytest.approx(3000 * 2**20, rel=0.001)
    job = await cluster.submit(["python", "-c", ON_A_GPU])
    assert (await job.wait()).ok, await job.logs()
    assert "saw 0,1" in await job.logs()

    waiting = "touch ~/began; until [ -e ~/go ]; do sleep 0.2; done; echo whole"
    command = asyncio.create_task(cluster.run(waiting, node="worker-0"))
    await eventually(slurm.login.path("~/began").exists)
    slurm.run("sbatch -p urgent -w node2 -c 4 --wrap true -o /dev/null")
    # The job drains its Ray by itself, and runs on.
    await eventually(lambda: not raylets(slurm.rack[2]))
    slurm.run("touch ~/go")
    assert (await command).stdout == "whole\n"
    assert (await nodes(cluster))["worker-0"].seconds_left <= 300
    plan = await cluster.plan()
    assert kinds(plan) == {"worker-0": "replace"}
    assert "it is being preempted" in str(reasons(plan, "worker-0"))
    await cluster.down()


@pytest.mark.ray
@pytest.mark.slow
@site(patience=5)
async def test_a_wait_outlasts_the_controller(slurm, client, clock):
    cluster = client(slurm.config(0, SIZE))
    await cluster.up()
    first, second = [
        await cluster.submit(f"until [ -e ~/{name} ]; do sleep 0.2; done") for name in "ab"
    ]
    waits = [asyncio.create_task(job.wait()) for job in (first, second)]

    async def minutes_pass():
        for _ in range(16):
            await asyncio.sleep(1)
            clock.skip(9)
        assert not waits[1].done(), waits[1].result()

    slurm.stop_controllers()
    await minutes_pass()
    slurm.run("touch ~/a")
    assert (await asyncio.wait_for(waits[0], 30)).ok
    # Without the controller, no new step can be had.
    slurm.login.drop_ssh()
    await minutes_pass()
    slurm.start_controllers()
    slurm.run("touch ~/b")
    assert (await asyncio.wait_for(waits[1], 90)).ok
    await cluster.down()


@pytest.mark.ray
@pytest.mark.slow
async def test_a_watch_mends_a_cluster_whose_jobs_all_ended_but_not_one_taken_down(slurm, client):
    config = slurm.config(0, SIZE, max_workers=2)
    owner = client(config)
    await owner.up()
    await owner.scale(1)
    before = slurm.jobs()
    slurm.run("sbatch -p urgent -N 2 -c 4 --wrap true -o /dev/null")
    await eventually(lambda: not slurm.jobs())

    async def watch_until(config, is_awaited):
        watcher = client(config)
        events = watcher.events()
        async with watcher.watch(interval=1), asyncio.timeout(240):
            async for event in events:
                print(event)
                if is_awaited(event):
                    return

    def notice(words):
        return lambda event: isinstance(event, Notice) and words in event.message

    other = changed(config, provider={"sbatch": {"time": "9:00"}})
    await watch_until(other, notice("not for this config"))
    assert not slurm.jobs()
    await watch_until(config, lambda event: isinstance(event, ApplyFinished) and event.ok)
    assert slurm.jobs().keys() == before.keys()
    assert {x.state for x in (await nodes(owner)).values()} == {NodeCondition.READY}
    assert not await owner.plan()

    # This `down` gets no further than cancelling the head's job.
    await owner.scale(0)
    dying = '#!/bin/sh\n/usr/bin/scancel "$@"; touch ~/cancelled; sleep 600'
    write(slurm.login, "/usr/local/bin/scancel", dying, "root")
    slurm.login.run("chmod +x /usr/local/bin/scancel", "root")
    down = asyncio.create_task(owner.down())
    await eventually(slurm.login.path("~/cancelled").exists)
    down.cancel()
    await asyncio.wait([down])
    await watch_until(config, notice("the cluster is down"))
    assert not slurm.jobs()
