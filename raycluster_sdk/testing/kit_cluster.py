"""The one cluster that the provider suite looks at."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from pathlib import Path

import attrs

from raycluster_sdk.cluster.updater import Updater
from raycluster_sdk.concurrency import gather
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.model.names import HEAD
from raycluster_sdk.model.requests import Command
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Head, Node
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.runners.streams import Buffer
from raycluster_sdk.testing.report import expect_equal
from raycluster_sdk.testing.scripts import MOUNTED_TEXT, ODD_VALUE, SETUP, Script
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.observe.nodes import find


class KitCluster:
    """The caller's config, with a mount, a setup command and variables added."""

    def __init__(self, provider: Provider, config: ClusterConfig, scratch: Path) -> None:
        self.provider = provider
        self.updater = Updater(provider)
        self.scratch = scratch
        self.folder = f".raycluster-kit-{secrets.token_hex(4)}"
        (scratch / "mount").mkdir()
        (scratch / "mount" / "note").write_text(MOUNTED_TEXT)
        self.config = attrs.evolve(
            config,
            env={**config.env, "KIT_FOLDER": self.folder, "KIT_NODE": ODD_VALUE},
            file_mounts={**config.file_mounts, f"~/{self.folder}/mount": scratch / "mount"},
            setup_commands=(*config.setup_commands, SETUP.text),
        )
        self.layout = layout = Layout(self.config)
        groups = [group for group, count in layout.initial_counts.items() for _ in range(count)]
        if len(groups) != 1:
            raise ConfigError(
                f"the provider suite needs a head and one worker, and the config has {len(groups)}"
                " workers; list one host, or set min_workers to 1"
            )
        worker = f"{groups[0]}-0" if layout.counted else layout.pools[groups[0]][0]
        self.specs: tuple[NodeSpec, NodeSpec] = layout.spec(layout.head), layout.spec(worker)

    async def nodes(self) -> tuple[Node, Node]:
        """The head and the worker, as they are now."""
        head, worker = await gather(*(find(self.provider, spec) for spec in self.specs))
        facts = head.head or Head(ip=head.address, token=head.token)
        return Node(self.specs[0], head, facts), Node(self.specs[1], worker, facts)

    async def listed(self, config: ClusterConfig | None = None) -> list[str]:
        """The nodes that have a machine. An engine is always listed for the head."""
        machines = await self.provider.machines(config or self.config)
        return sorted(name for name, x in machines.items() if name != HEAD or not x.is_engine)

    async def expect(
        self, node: Node, script: Script, env: Mapping[str, str] | None = None
    ) -> None:
        """Run a command, which must do as its script says."""
        out, err = Buffer(), Buffer()
        command = Command(text=script.text, env=env or {}, stdout=out, stderr=err)
        found = await self.provider.driver(node).run(command), out.text(), err.text()
        wanted = script.exit_code, script.stdout, script.stderr
        expect_equal(f"{script.text} on {node.name}", found, wanted)
