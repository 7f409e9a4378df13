import asyncio
import pathlib

from raycluster_sdk import events
from tests.autoscale.tools import of_type
from tests.support.clusters import hosts


async def test_callbacks_and_iterators_get_the_same_events(connect):
    plain, awaited = [], []

    async def listener(event):
        await asyncio.sleep(0)
        awaited.append(event)

    for callback, heard in ((plain.append, plain), (listener, awaited)):
        cluster = connect(hosts(), on_event=callback)
        first, second = cluster.events(), cluster.events()
        await cluster.up()
        await cluster.down()
        await cluster.close()
        assert heard == [event async for event in first] == [event async for event in second]
    assert list(map(type, plain)) == list(map(type, awaited)) != []


async def test_events_name_cluster_and_node_and_come_in_order(connect, fake):
    heard = []
    fake.on_command("make", stdout="built\n")
    await connect(hosts(setup_commands=["make"]), on_event=heard.append).up()
    assert {(event.cluster, event.node) for event in heard} == {("demo", name) for name in "hab"}
    assert (type(heard[0]), heard[-1].ok) == (events.ApplyStarted, True)
    on_a = [type(event).__name__ for event in heard if event.node == "a"]
    setup, start = ["StepStarted", "Output", "StepFinished"], ["StepStarted", "StepFinished"]
    assert on_a == ["ActionStarted", *setup, *start, "ActionFinished"]


async def test_a_failure_is_an_event_too(connect, fake):
    heard = []
    fake.fail("a", "start")
    await asyncio.gather(connect(hosts(), on_event=heard.append).up(), return_exceptions=True)
    (failure,) = of_type(events.ActionFailed, heard)
    assert (failure.node, "injected" in failure.error, heard[-1].ok) == ("a", True, False)


async def test_an_iterator_is_live_and_ends_when_closed(connect):
    cluster = connect(hosts())
    stream = cluster.events()

    async def read():
        return [event async for event in stream]

    reader = asyncio.create_task(read())
    await cluster.up()
    stream.close()
    await cluster.down()
    assert len(of_type(events.ApplyFinished, await reader)) == 1


async def test_a_failing_listener_is_logged_and_breaks_nothing(connect, caplog):
    def fails(event):
        raise ValueError("plain")

    async def fails_later(event):
        raise ValueError("async")

    for listener in (fails, fails_later, lambda event: fails_later(event)):
        caplog.clear()
        cluster = connect(hosts(), on_event=listener)
        stream = cluster.events()
        assert len((await cluster.up()).succeeded) == 3
        await cluster.down()
        await cluster.close()
        assert caplog.text.count("an event listener failed") == len([_ async for _ in stream])


async def test_a_listener_that_never_returns_holds_up_nothing(connect, virtual_time):
    tasks = asyncio.all_tasks()

    async def hangs(event):
        await asyncio.Event().wait()

    cluster = connect(hosts(), on_event=hangs)
    assert len((await cluster.up()).succeeded) == 3
    await cluster.close()
    assert asyncio.all_tasks() == tasks


async def test_a_reader_that_falls_behind_loses_the_oldest(connect, monkeypatch):
    monkeypatch.setattr(events, "BACKLOG", 3)
    heard = []
    cluster = connect(hosts(), on_event=heard.append)
    stream = cluster.events()
    await cluster.up()
    stream.close()
    assert [event async for event in stream] == heard[-3:]


def test_the_manual_lists_every_event():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
    kinds = set(events.__all__) - {"Event", "EventStream"}
    assert {kind for kind in kinds if f"`{kind}`" not in page} == set()
