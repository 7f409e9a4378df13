"""A node whose builds run in subprocesses of this machine."""

import os
import sys
from pathlib import Path

import attrs

from raycluster_sdk import FakeProvider
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.state import Head, Node, NodeState
from raycluster_sdk.node import python_env
from raycluster_sdk.node.environment import invocation
from raycluster_sdk.node.facts import read_facts
from raycluster_sdk.node.invocation import invoke
from raycluster_sdk.node.node_shell import NodeShell
from raycluster_sdk.node.steps import Reporter
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.decide.snapshot import Snapshot
from raycluster_sdk.updater.observe.python_env import with_python_envs


async def planned(config):
    """The config's layout, with its environments."""
    layout = Layout(config)
    snapshot = Snapshot(layout=layout, specs={layout.head: layout.spec(layout.head)})
    return (await with_python_envs(FakeProvider(), snapshot, Scanner())).layout


class Host:
    """One of the nodes that share the test's home. Its PATH is ~/bin, which has a Python."""

    def __init__(self, name, home, layout):
        self.name, self.home, self.layout, self.output = name, home, layout, Buffer()
        self.root = home / ".local/share/raycluster_sdk/python_envs/demo"
        if not (home / "bin/python3").exists():
            (home / "bin").mkdir(exist_ok=True)
            (home / "bin/python3").symlink_to(os.path.realpath(sys.executable))
            (home / ".bashrc").write_text("alias rm='rm -i' ln=false\nset -C\n")
        self.folder = Path(self._place()[0].folder(str(home)))
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def environment(self):
        return self.layout.spec(self.name).settings.python_env

    @property
    def env(self):
        return (self.folder / "python_env").resolve()

    def _place(self):
        spec = self.layout.spec(self.name)
        settings = attrs.evolve(spec.settings, activate="PATH=~/bin:/usr/bin:/bin")
        spec = attrs.evolve(spec, login=None, settings=settings)
        return NodeShell(spec, ProcessRunner()), Node(spec, NodeState(), Head())

    async def build(self):
        pythons = (self.environment.pins.python,)
        await python_env.build(*self._place(), pythons, Reporter(output=self.output))

    async def switch(self):
        await python_env.switch(self._place()[0])

    async def run(self, command):
        (shell, node), said = self._place(), Buffer()
        await invoke(shell, invocation(node, command), said, said)
        return said.text().strip()

    async def version(self, module="demo"):
        return await self.run(f"python -c 'import {module}; print({module}.VERSION)'")

    async def state(self):
        return await read_facts(self._place()[0], with_files=False)
