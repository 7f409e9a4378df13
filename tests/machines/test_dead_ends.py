"""Requests and setups that can never work are named at once."""

import asyncio

import attrs
import pytest

from raycluster_sdk import ApplyError, ClusterConfig, ConfigError, ConflictError, find_clusters
from raycluster_sdk.config.hosts import Login
from raycluster_sdk.errors import CommandError, UnreachableError
from raycluster_sdk.model.lease import Forecast
from raycluster_sdk.providers.pool.claims import Claim, HostState
from raycluster_sdk.providers.pool.placement import Placement
from raycluster_sdk.providers.pool.survey import Survey
from raycluster_sdk.providers.slurm.queue import Job, JobId, why_blocked
from raycluster_sdk.providers.slurm.requests import why_too_long
from raycluster_sdk.providers.sourced import SourceProvider
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import hosts
from tests.support.drivers import intercept


def config(provider, **keys):
    return ClusterConfig.from_dict({"cluster_name": "demo", "provider": provider, **keys})


@pytest.mark.parametrize(
    ("partition", "reason", "blocked"),
    [("a", "PartitionTimeLimit", True), ("a,b", "PartitionTimeLimit", False), ("a", "None", False)],
)
def test_a_job_over_the_time_limit_is_blocked(partition, reason, blocked):
    slurm = config({"type": "slurm", "sbatch": {"partition": partition}})
    job = Job(JobId(1), "head", "PENDING", reason, "", None, None, False, 0)
    assert bool(why_blocked(slurm, job)) == blocked


@pytest.mark.parametrize(
    ("limit", "most", "more"),
    [
        ("30:00", "30", "31"),
        ("30:00", "30:00", "30:01"),
        ("2:00:00", "2:00:00", "0-3"),
        ("1-02:00:00", "1-2", "1-2:01"),
        ("1-02:00:00", "26:00:00", "1-2:00:01"),
    ],
)
def test_each_form_of_a_time_is_held_against_the_partitions_limit(limit, most, more):
    said = f"limit {limit} of main\n"
    assert not why_too_long({"time": most}, said)
    assert f"{more}, is above the {limit}" in why_too_long({"time": more}, said)
    assert not why_too_long({"time": more, "qos": "long"}, said)
    assert not why_too_long({"time": more}, "limit infinite of main\n")
    assert not why_too_long({}, said)


async def test_a_blocked_machine_is_not_waited_for(connect, fake):
    async def blocked(config, listed=fake.machines):
        return {k: attrs.evolve(x, blocked="too long") for k, x in (await listed(config)).items()}

    fake.queue()
    fake.machines = blocked
    cluster = connect(config({"type": "custom"}))
    with pytest.raises(ApplyError, match="cannot start: too long"):
        await cluster.up()
    assert not (await cluster.check()).ok


def test_a_pool_that_can_never_fit_says_so():
    pool = config({"type": "pool", "hosts": ["a", "b", "c"]})
    specs = [Layout(pool).spec(name) for name in ("head", "worker-0", "worker-1", "worker-2")]
    survey = Survey(pool, Placement(cluster="demo", listed="abc", seen={}, silent={}))
    assert not survey.too_small(specs[:3])
    assert "has 3 for the 4 nodes" in survey.shortage(specs, ())
    assert "acquire_timeout_s" not in survey.shortage(specs, ())


async def test_a_hopeless_shortage_is_not_waited_out(connect, fake):
    forecast = Forecast(shortages={"head": "too small"}, hopeless=True)
    fake.forecast = lambda specs: asyncio.sleep(0, forecast)
    with pytest.raises(ConflictError, match="too small"):
        await connect(config({"type": "custom"}, update={"acquire_timeout_s": 60})).up()


def test_a_source_that_lacks_a_method_is_refused():
    class Mine:
        machines = acquire = release = hold = print

    with pytest.raises(ConfigError, match="Mine is no HostSource, as it lacks forecast;"):
        SourceProvider(Mine())


async def test_a_config_in_the_place_of_hosts_is_not_quoted(fake):
    with pytest.raises(ConfigError, match=r"not a ClusterConfig$"):
        await find_clusters(hosts(), provider=fake)


@pytest.mark.parametrize(("key", "ok"), [("setup", False), ("initialization", True)])
async def test_only_what_runs_before_activate_excuses_it(connect, fake, key, ok):
    async def failing(method, node, **options):
        raise CommandError(node.name, "check", "activate", 1, "")

    intercept(fake, ray_install=failing)
    report = await connect(hosts("", activate="false", **{f"{key}_commands": ["x"]})).check()
    assert [each.ok for each in report.findings if "Mend `activate`" in each.message] == [ok]


async def test_a_hanging_bashrc_gets_no_advice_about_power(connect, fake):
    fake.fail("a", "observe", times=9, error=UnreachableError("a", "~/.bashrc must not wait"))
    (problem,) = [each for each in (await connect(hosts()).check()).findings if not each.ok]
    assert problem.message.endswith("~/.bashrc must not wait")


def test_a_takeover_is_told_briefly():
    a, b = (Login(name=name, address=name) for name in "ab")
    ours = Claim(cluster="demo", node="head", places={"head": a, "worker-0": b})
    theirs = Claim(cluster="other", node="head", by="ann@laptop")
    seen = {
        "a": HostState(login=a, machine="1", claim=ours, is_our_users=True),
        "b": HostState(login=b, machine="2", claim=theirs, owner="ann"),
    }
    machines = Survey(
        config({"type": "pool", "hosts": ["a", "b"]}),
        Placement(cluster="demo", listed="ab", seen=seen, silent={}),
    ).machines()
    assert machines["worker-0"].lost == "it was taken over: held by the cluster other of ann"
