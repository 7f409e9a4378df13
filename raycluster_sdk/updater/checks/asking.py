"""Putting a check's question to a node, which may be unable to answer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.model.state import Node

T = TypeVar("T")
_TIMEOUT_S = 45


class Unchecked(Exception):
    """A question got no answer. The text says why, and holds no secret."""

    def __init__(self, reason: str, cause: Exception) -> None:
        super().__init__(reason)
        self.cause = cause


async def ask(node: Node, question: Awaitable[T], seconds: float = _TIMEOUT_S) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await question
    except TimeoutError as error:
        raise Unchecked(f"a command got no answer in {seconds} s", error) from None
    except Exception as error:
        # A check that cannot be made stops nothing; the step that needs the node reports it.
        redact = Redactor.of(node.spec.config, node.head.token)
        raise Unchecked(redact(str(error)) or type(error).__name__, error) from None


def unchecked(name: str, subject: str, why: object) -> Finding:
    return Finding(name, True, subject, f"could not be checked: {why}", checked=False)
