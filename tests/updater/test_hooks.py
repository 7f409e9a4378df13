import pytest

from raycluster_sdk import ApplyError, CommandTimeoutError
from tests.support.clusters import changed, hosts, kinds, steps
from tests.support.drivers import intercept

CONFIG = hosts(hooks={"post_start": ["warm"], "on_ready": ["serve"], "pre_stop": ["flush"]})


async def test_hooks_are_planned_and_on_ready_comes_last(connect, fake):
    result = await connect(CONFIG).up()
    assert "runs hooks: post_start, on_ready" in str(result.plan)
    assert steps(fake, "a") == ["start", "post_start"]
    assert steps(fake)[-1] == "h on_ready"


async def test_on_ready_runs_once_for_each_life(running, fake):
    cluster = await running(CONFIG)
    await cluster.up(changed(CONFIG, worker_setup_commands=["make"]))
    assert steps(fake, "a") == ["pre_stop", "stop", "setup", "start", "post_start"]
    assert steps(fake, "h") == []
    fake.crash("h")
    await cluster.up()
    assert steps(fake, "h") == ["stop", "start", "post_start", "on_ready"]


@pytest.mark.parametrize(
    ("edit", "ran"),
    [
        ({"on_ready": ["other"]}, ["h on_ready"]),
        ({"post_start": ["other"]}, ["a post_start", "b post_start", "h post_start"]),
        ({"pre_stop": ["other"]}, []),
        ({"on_ready": []}, []),
    ],
)
async def test_editing_a_hook_restarts_nothing(running, fake, edit, ran):
    cluster = await running(CONFIG)
    result = await cluster.up(changed(CONFIG, hooks=edit))
    assert set(kinds(result.plan).values()) == {"hook"}
    assert sorted(steps(fake)) == ran
    assert not await cluster.plan()


@pytest.mark.parametrize(("hook", "nodes"), [("serve", "h"), ("warm", "hab")])
async def test_a_failed_hook_is_all_that_the_next_plan_holds(connect, fake, hook, nodes):
    cluster = connect(CONFIG)
    fake.on_command(hook, exit_code=3, stderr="no model\n")
    with pytest.raises(ApplyError, match="no model"):
        await cluster.up()
    assert kinds(await cluster.plan()) == dict.fromkeys(nodes, "hook")
    fake.on_command(hook)
    await cluster.up()
    assert not await cluster.plan()


@pytest.mark.parametrize("trouble", [{"exit_code": 1}, {"seconds": 1000}])
async def test_pre_stop_cannot_block_down(running, fake, trouble):
    events = []
    cluster = await running(
        changed(CONFIG, update={"pre_stop_timeout_s": 0.05}), on_event=events.append
    )
    fake.on_command("flush", **trouble)
    assert len((await cluster.down()).succeeded) == 3
    notices = [event.message for event in events if type(event).__name__ == "Notice"]
    assert ["pre_stop" in message for message in notices] == [True] * 3


async def test_a_hanging_hook_meets_its_deadline(connect, fake):
    fake.on_command("serve", stdout="loading", seconds=1000)
    with pytest.raises(ApplyError) as raised:
        await connect(changed(CONFIG, update={"command_timeout_s": 0.5})).up()
    assert isinstance(raised.value.failed["h"], CommandTimeoutError)
    assert raised.value.failed["h"].output == "loading"


async def test_pre_stop_is_told_of_the_head_that_still_runs(running, fake, monkeypatch):
    cluster, ports = await running(CONFIG), {}

    def note_port(method, node, step, *rest, **records):
        ports.setdefault(step.name, set()).add(node.head.gcs_port)
        return method(step, *rest, **records)

    intercept(fake, perform=note_port)
    await cluster.up(changed(CONFIG, ray={"port": 7000}))
    assert (ports["pre_stop"], ports["post_start"]) == ({6379}, {7000})


async def test_a_node_whose_removal_was_cut_short_gets_its_hooks_again(running, fake):
    cluster = await running(CONFIG)
    fake.place_work("b", "actor")
    fake.fail("a", "stop")
    with pytest.raises(ApplyError):
        await cluster.up(changed(CONFIG, provider={"worker_ips": ["b"]}))
    await cluster.up(CONFIG)
    assert steps(fake, "a")[-2:] == ["start", "post_start"]
