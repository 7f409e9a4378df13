"""Having an engine ask a registry for an image, with the logins that are stored for it."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from raycluster_sdk.errors import RayClusterError, UnreachableError
from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.registry import auth_headers, registry_of, split_image
from raycluster_sdk.runners.engine.replies import PullProgress, error_in, json_object

_DIGEST_TIMEOUT_S = 5
# Podman says nothing while it fetches a layer.
_PULL_SILENCE_S = 1800
# Registries also answer "not found" to hide a private image.
_MAY_BE_LOGIN = re.compile(
    "auth|denied|forbidden|credential|login|not found|40[134]", re.IGNORECASE
)


async def pull(engine: Engine, image: str, on_progress: Callable[[int, int], None]) -> None:
    """Pull an image, with each stored login in turn.

    `on_progress` gets the bytes done and their total, which grows as layers start.
    aiodocker's `pull` takes a broken stream for a finished one, leaves the pull running when
    it is cancelled, and refuses a login for a name without a registry.
    """
    refusals: list[EngineRefusal] = []
    try:
        async for headers in auth_headers(engine.logins, image):
            try:
                await _pull(engine, image, headers, on_progress)
                return
            except EngineRefusal as refusal:
                refusals.append(refusal)
                if not _MAY_BE_LOGIN.search(refusal.reason):
                    break
    except UnreachableError as error:
        raise UnreachableError(error.node, f"while pulling {image}: {error.reason}") from None
    reasons = "; then ".join(dict.fromkeys(refusal.reason for refusal in refusals))
    registry = registry_of(image)
    advice = f", and that the host reaches {registry}"
    if _MAY_BE_LOGIN.search(reasons):
        advice = f"; if it is private, run `docker login {registry}`"
    raise EngineRefusal(
        f"cannot pull {image} on {engine.name}: {reasons}. Check the image's name{advice}",
        refusals[0].status,
        reasons,
    )


async def registry_digest(engine: Engine, image: str) -> str | None:
    """The digest that a pull would fetch, or None if it cannot be had in a few seconds.

    aiodocker has no call for this.
    """
    path = f"distribution/{image}/json"
    with contextlib.suppress(TimeoutError, RayClusterError):
        async with asyncio.timeout(_DIGEST_TIMEOUT_S):
            async for headers in auth_headers(engine.logins, image):
                with contextlib.suppress(EngineRefusal):
                    match await engine.request("GET", path, headers=headers):
                        case {"Descriptor": {"digest": str(digest)}}:
                            return digest
    return None


def repo_digests(image_inspect: Mapping[str, Any]) -> set[str]:
    """The digests, such as `sha256:...`, under which registries hold an inspected image."""
    return {name.rpartition("@")[2] for name in image_inspect.get("RepoDigests") or ()}


async def _pull(
    engine: Engine, image: str, headers: Mapping[str, str], on_progress: Callable[[int, int], None]
) -> None:
    repository, tag = split_image(image)
    params = {"fromImage": repository, "tag": tag}
    progress = PullProgress(on_progress)
    async with engine.response(
        "POST", "images/create", params, headers=headers, timeout=None, silence=_PULL_SILENCE_S
    ) as response:
        async for line in response.content:
            message = json_object(line)
            if (reason := error_in(message)) is not None:
                raise EngineRefusal(reason, 500)
            progress.note(message)
    if await engine.request("GET", f"images/{image}/json", missing_ok=True) is None:
        raise EngineRefusal("the pull ended without the image", 500)
