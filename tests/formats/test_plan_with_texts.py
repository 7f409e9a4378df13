"""A saved plan of format 2 opens in every later release. Never regenerate the sample."""

from pathlib import Path

from raycluster_sdk import Plan
from tests.support.clusters import hosts

_COMMAND = "echo " + "long " * 200


async def test_it_is_the_plan_that_was_saved(running):
    saved = Plan.from_json(Path(__file__).with_name("plan_format_2.json").read_text())
    texts = [(each.before, each.after) for action in saved.actions for each in action.reasons]
    assert texts == [(_COMMAND + "old", _COMMAND + "new")] * 3
    assert Plan.from_json(saved.to_json()) == saved
    cluster = await running(hosts(hooks={"post_start": [_COMMAND + "old"]}))
    fresh = await cluster.plan(hosts(hooks={"post_start": [_COMMAND + "new"]}))
    assert fresh.actions == saved.actions
