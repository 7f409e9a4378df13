"""Building Python environments, all with the Python that the head has."""

from __future__ import annotations

from raycluster_sdk.model.python_env import is_within
from raycluster_sdk.model.record import Versions
from raycluster_sdk.node.steps import Build
from raycluster_sdk.updater.execute.context import ApplyContext
from raycluster_sdk.updater.execute.perform import perform
from raycluster_sdk.updater.observe.versions import running_versions


async def build(context: ApplyContext, name: str) -> None:
    """Ray needs one patch level on all nodes, so workers wait until the head has found its own."""
    spec, head = context.snapshot.specs[name], context.head
    assert spec.settings.python_env is not None
    pins, running = spec.settings.python_env.pins, running_versions(context.diff)
    if not spec.is_head and head.spec.settings.python_env:
        await head.wait(head.has_python)
    known = head.python or (running and running.python)
    pythons = [known] if known and is_within(known, pins.python) else []
    # A head may move on to another patch level, and take its workers along.
    if spec.is_head or not pythons:
        pythons.append(pins.python)
    python = await perform(context, name, Build(tuple(dict.fromkeys(pythons))))
    if pins.ray:
        context.built[name] = Versions(pins.ray, python)
    if spec.is_head:
        head.python = python
        head.has_python.set()
