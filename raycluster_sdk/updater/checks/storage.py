"""Whether the folder of `shared_storage` is one folder, in which every node can write."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Awaitable, Collection, Hashable, Sequence

import attrs

from raycluster_sdk.concurrency import ANSWER_TIMEOUT_S, for_each
from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.facts import StorageFault
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks.asking import Unchecked, ask, unchecked
from raycluster_sdk.updater.decide.fields import is_recorded

SUBJECT = "storage"


def needs_new_container(node: Node) -> bool:
    """Whether it has no running container that sees the folder as the wanted one would."""
    spec, record = node.spec, node.state.record
    if not spec.settings.image:
        return False
    if record is None or Step.CONTAINER in record.pending or not node.state.container_runs:
        return True
    return not all(
        is_recorded(record, spec.cluster, name, getattr(spec.settings, name))
        for name in ("shared_storage", "image")
    )


def may_mount_later(node: Node) -> bool:
    """Whether the host has yet to run commands of the user's, which may mount the folder."""
    settings, record = node.spec.settings, node.state.record
    steps = [Step.INITIALIZE, *([] if settings.image else [Step.SETUP])]
    if record and record.fields:
        steps = [step for step in steps if step in record.pending]
    return node.has_host and not node.state.raylet and any(map(settings.commands, steps))


async def prove_storage(
    provider: Provider,
    writer: Node,
    readers: Sequence[Node],
    *,
    in_image: Collection[str],
    keep_folder: bool,
) -> dict[str, Finding]:
    """A finding for each node. Those `in_image` are tested in a container of the wanted image."""
    folder, mark = writer.spec.settings.shared_folder, f".raycluster-check-{secrets.token_hex(8)}"
    found: dict[str, Finding] = {}

    async def judge(node: Node, question: Awaitable[StorageFault | None], good: str) -> Finding:
        try:
            fault = await ask(node, question, ANSWER_TIMEOUT_S)
        except Unchecked as error:
            if not isinstance(error.cause, TimeoutError):
                return unchecked(node.name, SUBJECT, error)
            hung = f"shared_storage ({folder}) does not answer. Check its mount and its server"
            return Finding(node.name, False, SUBJECT, hung)
        if fault is None:
            return Finding(node.name, True, SUBJECT, good)
        on_host = node.spec.settings.image and node.name not in in_image
        if fault.kind == "unwritable" and on_host and needs_new_container(node):
            return unchecked(node.name, SUBJECT, "the image, whose user counts, is not there yet")
        return Finding(node.name, False, SUBJECT, _problem(node, writer, fault))

    # Containers on one engine that are made alike see the same.
    alike: dict[Hashable, list[Node]] = {}
    for node in readers:
        is_own = node.has_host or node.name not in in_image
        alike.setdefault(node.name if is_own else node.spec.settings, []).append(node)

    async def read(nodes: list[Node]) -> None:
        first = nodes[0]
        question = provider.driver(first).find_mark(mark, in_image=first.name in in_image)
        finding = await judge(first, question, f"it shares {folder} with {writer.name}")
        found.update({node.name: attrs.evolve(finding, node=node.name) for node in nodes})

    marking = provider.driver(writer).mark_storage(
        mark, in_image=writer.name in in_image, keep_folder=keep_folder
    )
    stack = contextlib.AsyncExitStack()
    try:
        own = await judge(writer, stack.enter_async_context(marking), f"it can write in {folder}")
        if own.ok and own.checked:
            await for_each(list(alike.values()), read)
    finally:
        with contextlib.suppress(Unchecked):
            await ask(writer, stack.aclose())
    why = f"{writer.name} could not write there first"
    return {
        writer.name: own,
        **{x.name: found.get(x.name) or unchecked(x.name, SUBJECT, why) for x in readers},
    }


def _problem(node: Node, writer: Node, fault: StorageFault) -> str:
    folder = node.spec.settings.shared_folder
    if fault.kind == "unseen":
        return (
            f"shared_storage ({folder}) is not the folder that {writer.name} has: a file that"
            f" {writer.name} wrote there did not appear {fault.detail}. Mount one file system at"
            " that path on every host, or give a URI"
        )
    who, advice = "it", "Give that user the right to write there"
    if node.spec.settings.image:
        who, advice = "its container", f"{advice}, or choose another with --user in run_options"
    if node is not writer:
        advice += f". It must also be able to write in folders that {writer.name} makes"
    return f"{who} cannot write in shared_storage ({folder}): {fault.detail}. {advice}"
