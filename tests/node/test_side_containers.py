"""The short-lived containers of a node, on a real engine. No Ray starts here."""

import pytest

from raycluster_sdk.model.state import NodeState
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.new_container import trial
from raycluster_sdk.node.node_shell import container_folder
from raycluster_sdk.node.side_containers import builder, probe, state_reader
from raycluster_sdk.runners.engine.archives import read_file
from raycluster_sdk.runners.engine.client import Engine
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.containers import closing
from tests.support.real import engine_leftovers, local_docker, on_engine

OFFLINE = {"HostConfig": {"NetworkMode": "none"}}


@pytest.fixture
async def box(images):
    spec = Layout(on_engine(images, "side")).spec("head")
    async with closing(await Engine.from_client(None)) as engine:
        box = NodeContainer(spec, engine, "docker", ProcessRunner())
        yield box
        for volume in await box.volumes.own(NodeState()):
            local_docker(f"volume rm {volume.name}")
    assert engine_leftovers(local_docker, spec.cluster) == []


async def test_only_the_builder_writes_to_the_nodes_volume_and_none_is_left(box):
    async with builder(box, OFFLINE, NodeState()) as (shell, _):
        await shell.script("writing", 'echo built >"$state/note"', root=True)
    for other in (probe(box), trial(box, OFFLINE)):
        async with other as shell:
            assert await shell.script("reading", 'cat "$state/note" || :') == b""
            assert (await box.find(with_files=False)).container is None
    async with state_reader(box) as name:
        path = f"{container_folder(box.spec)}/note"
        assert await read_file(box.engine, name, path) == b"built\n"
