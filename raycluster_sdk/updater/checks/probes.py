"""Running the library's own questions on a node, through the provider's `run`."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import re
import shlex
from collections.abc import AsyncIterator, Callable, Iterable

import attrs

from raycluster_sdk.concurrency import cancel
from raycluster_sdk.model.requests import Command, Probe, Where
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.script import load_script

Target = tuple[str, int]
# The values of a probe's `probe KEY VALUE` lines, by key. A key that was not printed has none.
Answer = collections.defaultdict[str, list[str]]

_TIMEOUT_S = 45
# A listener ends with its caller. This is for a provider that loses track of it.
_LISTEN_S = 1800


class Unchecked(Exception):
    """A probe could not be run, or gave no answer. The text says why, and holds no secret."""

    def __init__(self, reason: str, cause: Exception | None = None) -> None:
        super().__init__(reason)
        self.cause = cause


async def ask(
    provider: Provider,
    node: Node,
    probe: Probe,
    *,
    where: Where | None = None,
    in_image: bool = False,
    **variables: object,
) -> Answer:
    """Run a probe; by default where Ray runs, or on the host while there is no container."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await _run(provider, node, probe, where, in_image, variables, lambda _: None)
    except TimeoutError as error:
        raise Unchecked(f"a command got no answer in {_TIMEOUT_S} s", error) from None


@contextlib.asynccontextmanager
async def listening(
    provider: Provider, node: Node, targets: Iterable[Target]
) -> AsyncIterator[set[str]]:
    """Hold ports open on a node, and yield those that are, as `target_text` writes them."""
    probe, answers, begun = Probe("listen", tuple(targets)), list[Answer](), asyncio.Event()
    if not probe.targets:
        yield set()
        return

    def on_done(answer: Answer) -> None:
        answers.append(answer)
        begun.set()

    task = asyncio.create_task(
        _run(provider, node, probe, None, False, {"seconds": _LISTEN_S}, on_done)
    )
    task.add_done_callback(lambda _: begun.set())
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(begun.wait(), _TIMEOUT_S)
        yield set(answers[0]["listening"]) if answers else set()
    finally:
        await cancel(task)


def container_runs(node: Node) -> bool:
    return node.state.container is not None and node.state.container.running


def target_text(target: Target) -> str:
    return f"{target[0]}/{target[1]}"


async def _run(
    provider: Provider,
    node: Node,
    probe: Probe,
    where: Where | None,
    in_image: bool,
    variables: dict[str, object],
    on_done: Callable[[Answer], None],
) -> Answer:
    answer: Answer = collections.defaultdict(list)
    unfinished = b""

    async def take(chunk: bytes) -> None:
        nonlocal unfinished
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            if found := re.fullmatch(r"probe (\w+) ?(.*)", line.decode(errors="replace")):
                answer[found[1]].append(found[2])
                if found[1] == "done":
                    on_done(answer)

    variables = {"targets": " ".join(map(target_text, probe.targets)), **variables}
    assignments = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in variables.items())
    command = Command(
        text=assignments + load_script("updater.checks", f"probe_{probe.kind}"),
        where=where or _usual_place(node),
        # Only the question about Ray depends on it, and a broken one must not hide the rest.
        activate=probe.kind == "ray",
        in_image=in_image,
        probe=probe,
        stdout=take,
    )
    token = node.head.token
    # Given a token, the command would leave it on the node.
    node = attrs.evolve(node, head=attrs.evolve(node.head, token=None))
    try:
        status = await provider.run(node, command)
    except Exception as error:
        redact = Redactor.of(node.spec.config, token)
        # Any error: a provider written before there were probes may refuse them in its own way.
        raise Unchecked(redact(str(error)) or type(error).__name__, error) from None
    if not answer["done"]:
        raise Unchecked(f"the probe ended with status {status} before it had answered")
    return answer


def _usual_place(node: Node) -> Where:
    return "host" if node.spec.has_host and not container_runs(node) else "auto"
