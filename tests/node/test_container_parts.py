"""Images, GPUs, volume names and stopped containers, on replies in the engines' forms."""

import asyncio
import collections
import contextlib
import json
import tempfile
import time

import pytest
from aiohttp import web

from raycluster_sdk.config.run_options.translation import translate
from raycluster_sdk.node import gpus
from raycluster_sdk.node.image import ensure_image, wanted_build
from raycluster_sdk.node.stopped import how_it_ended
from raycluster_sdk.node.volumes import NodeVolumes
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.engine.objects import volume_sizes
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.clusters import counted, hosts
from tests.support.containers import closing

IMAGE = "registry.test/app:1"
SPEC = Layout(counted(image=IMAGE)).spec("head")


@contextlib.asynccontextmanager
async def engine_with(replies):
    """An engine that answers these paths, and counts the requests for each."""
    asked = collections.Counter()

    async def answer(request):
        path = request.path.removeprefix("/v1.53").lstrip("/")
        asked[path] += 1
        if reply := {"version": {"ApiVersion": "1.53"}, **replies}.get(path):
            return web.json_response(reply)
        return web.Response(status=404, text=json.dumps({"message": "not found"}))

    server = web.ServerRunner(web.Server(answer))
    await server.setup()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        await web.UnixSite(server, f"{folder}/socket").start()
        try:
            async with closing(await Engine.from_client(f"unix://{folder}/socket")) as engine:
                yield engine, asked
        finally:
            await server.cleanup()


def in_containerd(digest, **fields):
    return {"Id": digest, "RepoDigests": [f"registry.test/app@{digest}"], **fields}


def published(name, digest):
    return {f"distribution/{name}/json": {"Descriptor": {"digest": digest}}}


@pytest.mark.parametrize(
    ("fields", "in_registry", "wanted"),
    [
        ({}, False, "sha256:here"),
        ({"Identity": {"Build": [{"Ref": "x"}]}}, False, "sha256:here"),
        ({}, True, "sha256:there"),
        ({"Identity": {"Pull": [{"Repository": "registry.test/app"}]}}, False, "sha256:there"),
    ],
)
async def test_only_an_image_from_the_registry_follows_it(fields, in_registry, wanted):
    replies = {f"images/{IMAGE}/json": in_containerd("sha256:here", **fields)}
    replies |= published(IMAGE, "sha256:there")
    if in_registry:
        replies |= published("registry.test/app@sha256:here", "sha256:here")
    async with engine_with(replies) as (engine, _):
        assert await wanted_build(engine, SPEC, {"Image": "sha256:here"}, 0) == wanted


@pytest.mark.parametrize("names_manifest", [True, False])
@pytest.mark.parametrize(("content", "wanted"), [("same", "sha256:old"), ("other", "sha256:new")])
async def test_a_cached_rebuild_is_the_same_image(names_manifest, content, wanted):
    new = in_containerd("sha256:new", Manifests=[{"ID": content}], RootFS={"Layers": [content]})
    replies = {f"images/{IMAGE}/json": new, "images/sha256:new/json": new}
    container = {"Image": "sha256:old"}
    if names_manifest:
        container["ImageManifestDescriptor"] = {"digest": "same"}
    else:
        replies["images/sha256:old/json"] = in_containerd("sha256:old", RootFS={"Layers": ["same"]})
    async with engine_with(replies) as (engine, _):
        assert await wanted_build(engine, SPEC, container, 0) == wanted


async def test_the_nodes_of_one_engine_share_the_registrys_answer():
    replies = {f"images/{IMAGE}/json": in_containerd("sha256:a"), **published(IMAGE, "sha256:a")}
    path, container = f"distribution/{IMAGE}/json", {"Image": "sha256:a"}
    async with engine_with(replies) as (engine, asked):
        began = time.perf_counter()
        await asyncio.gather(*(wanted_build(engine, SPEC, container, began) for _ in range(30)))
        assert asked.pop(path) == 1
        await asyncio.gather(*(ensure_image(engine, SPEC, print) for _ in range(30)))
        assert asked.pop(path) == 2
        replies |= published(IMAGE, "sha256:b") | published("registry.test/app@sha256:a", "a")
        assert await wanted_build(engine, SPEC, container, time.perf_counter()) == "sha256:b"


VOLUMES = [{"Name": "a", "UsageData": {"Size": 5}}, {"Name": "b", "UsageData": {"Size": -1}}]


@pytest.mark.parametrize(
    ("reply", "sizes"),
    [({"Volumes": VOLUMES}, {"a": 5}), ({"VolumeUsage": {"Items": VOLUMES}}, {"a": 5}), (None, {})],
)
async def test_sizes_of_volumes(reply, sizes):
    async with engine_with({"system/df": reply}) as (engine, _):
        assert await volume_sizes(engine) == sizes


def test_volumes_have_the_names_that_the_first_release_gave_them():
    volumes = NodeVolumes(Layout(hosts(["10.0.0.2"])).spec("10.0.0.2"), None, "docker")
    assert volumes.name_for("") == "raycluster-demo-10.0.0.2-5e2d52ee"
    assert volumes.name_for("~/app") == "raycluster-demo-10.0.0.2-a4978c83"


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ("--gpus all", "all"),
        ("--gpus 2", "0 1"),
        ('--gpus "device=1,GPU-3a" --runtime nvidia', "1 GPU-3a"),
        ("--device nvidia.com/gpu=3", "3"),
        ("--runtime nvidia", "all"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=0,2", "0 2"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=void", ""),
        ("--device /dev/fuse", ""),
    ],
)
def test_gpus_by_their_cdi_names(options, devices):
    body = translate(options.split(), files={}, environ={}, cwd="/")
    assert gpus.cdi_devices(body) == [f"nvidia.com/gpu={each}" for each in devices.split()]


HOUR = 3600
NEVER = "0001-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("fields", "booted", "said"),
    [
        ({}, 1, "the container ended with exit code 3 at 1970-01-01 02:00:00 UTC"),
        ({"ExitCode": 137}, None, "killed by SIGKILL (exit code 137) at"),
        ({"ExitCode": 137, "OOMKilled": True}, 1, "ran out of memory"),
        ({"ExitCode": 255}, 2 * HOUR - 5, "the host rebooted at 1970-01-01 01:59:55 UTC"),
        ({"ExitCode": 143}, 2 * HOUR + 90, "the host rebooted"),
        ({"FinishedAt": NEVER}, 9 * HOUR, "the host rebooted"),
        ({}, 9 * HOUR, "ended with exit code 3"),
        ({"Paused": True}, 1, "paused"),
    ],
)
def test_how_a_container_ended(fields, booted, said):
    times = {"StartedAt": "1970-01-01T01:00:00.123456789Z", "FinishedAt": "1970-01-01T02:00:00Z"}
    assert said in how_it_ended({"ExitCode": 3, **times, **fields}, booted)


def test_a_container_that_never_ran_has_not_died():
    assert how_it_ended({"ExitCode": 0, "StartedAt": NEVER, "FinishedAt": NEVER}, 1) == ""
