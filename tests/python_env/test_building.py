"""Builds by the real scripts, in subprocesses of this machine. No Ray is started."""

import asyncio
import platform
import sys
from pathlib import Path

import attrs
import pytest

from raycluster_sdk import CommandError
from raycluster_sdk.model.python_env import Environment, Pins, Sources
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node import python_env, uv
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.steps import Reporter
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles
from tests.support.clusters import hosts

PYTHON = platform.python_version()


class Host:
    """One of the nodes that share the test's home. Its PATH has a Python, but no uv."""

    def __init__(self, name, wheels, home):
        self.name, self.wheels, self.home = name, wheels, home
        self.root = home / ".local/share/raycluster_sdk/python_envs/demo"
        self.output, self.section = Buffer(), {}

    def _place(self, package="demo==1.0", python=PYTHON):
        pins = Pins(group=None, request="", python=python, packages=(package, "ray==2.61.0"))
        sources = Sources(args=("--no-index",), folders=(str(self.wheels.folder),))
        built = Environment(pins=pins, requirements="\n".join(pins.packages), sources=sources)
        config = hosts(python_env=self.section, activate="PATH=~/bin:/usr/bin:/bin")
        spec = Layout(config, files=LocalFiles(python_envs={None: built})).spec(self.name)
        spec = attrs.evolve(spec, login=None)
        shell = NodeShell(spec, ProcessRunner())
        Path(shell.folder(str(self.home))).mkdir(parents=True, exist_ok=True)
        return shell, Node(spec, NodeState(), Head())

    async def build(self, package, python=PYTHON):
        shell, node = self._place(package, python)
        await python_env.build(shell, node, (python,), Reporter(output=self.output))

    async def switch(self):
        await python_env.switch(self._place()[0])

    async def version(self):
        shell, node = self._place()
        said, command = Buffer(), "python -c 'import demo; print(demo.VERSION)'"
        await invoke(shell, invocation(node, command), said, said)
        return said.text().strip()

    async def state(self):
        return await read_facts(self._place()[0], with_files=False)

    def builds(self):
        return self.output.text().count("Installed 2 packages")


@pytest.fixture
def nodes(wheels, home):
    wheels.add_hollow_ray()
    (home / "bin").mkdir()
    (home / "bin/python3").symlink_to(sys.executable)
    (home / ".bashrc").write_text("alias rm='rm -i' ln=false\nset -C\n")
    return [Host(name, wheels, home) for name in "hab"]


async def test_a_shared_home_builds_once_and_old_environments_are_pruned(nodes, wheels):
    head, worker, late = nodes
    await asyncio.gather(*(each.build("demo==1.0") for each in nodes))
    assert sum(each.builds() for each in nodes) == 1
    await asyncio.gather(*(each.switch() for each in nodes))
    await head.build("demo==2.0")
    assert await head.version() == "1.0"
    await head.switch()
    assert (await head.version(), await worker.version()) == ("2.0", "1.0")
    for version in ("3.0", "4.0", "5.0"):
        wheels.add("demo", version)
        await head.build(f"demo=={version}")
        await head.switch()
    kept = sorted(each.name for each in head.root.glob("env-*/lib/*/site-packages/demo-*"))
    assert kept == [f"demo-{n}.0.dist-info" for n in (1, 3, 4, 5)]
    before = head.builds()
    await head.build("demo==3.0")
    await head.switch()
    assert (await head.version(), await late.version(), head.builds()) == ("3.0", "1.0", before)


async def test_failures_leave_the_environment_in_use_alone(nodes, wheels):
    head = nodes[0]
    await head.build("demo==1.0")
    await head.switch()
    (wheels.folder / "demo-6.0-py3-none-any.whl").write_text("no archive")
    with pytest.raises(CommandError, match="uv pip install"):
        await head.build("demo==6.0")
    with pytest.raises(CommandError, match=r"uv python install 3\.99"):
        await head.build("demo==2.0", "3.99")
    assert "This node has no Python 3.99" in head.output.text()
    assert "UV_PYTHON_INSTALL_MIRROR" in head.output.text()
    (environment,) = head.root.glob("env-*")
    state = await head.state()
    assert (await head.version(), state.has_python_env) == ("1.0", True)
    assert state.python_envs == str(head.root)
    assert (state.architecture, f"2.{state.glibc}") == (platform.machine(), platform.libc_ver()[1])

    (environment / "bin/ray").unlink()
    assert not (await head.state()).has_python_env
    await head.build("demo==1.0")
    assert (await head.state()).has_python_env


async def test_a_node_of_another_kind_gets_uv_from_the_index(wheels):
    wheels.add("uv", "1.0", files={"uv-1.0.data/scripts/uv": "for that kind"})
    sources = Sources(args=("--no-index",), folders=(str(wheels.folder),))
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    async with uv.program_for(other, sources) as program:
        assert program.read_text() == "for that kind"


async def test_the_advice_for_a_missing_python_fits_match_caller(nodes):
    head = nodes[0]
    head.section = {"match_caller": True}
    with pytest.raises(CommandError):
        await head.build("demo==1.0", "3.99.1")
    assert "Remove match_caller, set python_env.python" in head.output.text()
