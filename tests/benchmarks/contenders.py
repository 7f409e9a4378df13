"""Three ways to run the same cluster with the same flags: ours, Ray's launcher, and bare SSH."""

import asyncio
import importlib
import json
import shlex

from raycluster_sdk import Cluster
from tests.support.rack import SMALL_NODE

DASHBOARD_PORT = 8265
_SEALED = "RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"
# What raycluster_sdk.node.ray_start generates for the rack's config.
_START = f"{_SEALED} ray start --node-ip-address=$(hostname -i) --temp-dir=/tmp/ray " + " ".join(
    f"--{name}={value}" for name, value in SMALL_NODE.items()
)
_START_HEAD = (
    f"{_START} --head --port=6379 --include-dashboard=true --dashboard-host=0.0.0.0"
    f" --dashboard-port={DASHBOARD_PORT} --ray-client-server-port=10001"
)


class Contender:
    """Host 0 is the head. `up` and `swap` take the indexes of all the workers."""

    # Whether every `up` gives every node a new id.
    restarts = False

    def __init__(self, rack, token):
        self.rack, self.token = rack, token

    async def swap(self, workers):
        await self.up(workers)

    async def disconnect(self):
        """The next call makes new connections."""


class Ours(Contender):
    name = "ours"
    _cluster = None

    async def up(self, workers):
        config = self.rack.config(
            workers=workers, ray={"dashboard_host": "0.0.0.0"}, env={"RAY_AUTH_TOKEN": self.token}
        )
        self._cluster = self._cluster or Cluster(config)
        await self._cluster.up(config)

    async def run(self, command):
        return (await self._cluster.run(command)).stdout

    async def down(self):
        await self._cluster.down()

    async def disconnect(self):
        cluster, self._cluster = self._cluster, None
        if cluster:
            await cluster.close()


class Launcher(Contender):
    """It runs on the rack's last host, so its home, temp folder and network are its own."""

    name = "launcher"
    restarts = True

    def __init__(self, rack, token):
        super().__init__(rack, token)
        self._desk = rack[-1]
        self.mounts = {}
        with open(rack.key) as key:
            self._desk.run("umask 077; cat >key", stdin=key)

    async def up(self, workers, *flags):
        config = {
            "cluster_name": self.rack.cluster_name,
            "provider": {
                "type": "local",
                "head_ip": self.rack[0].ip,
                "worker_ips": [self.rack[index].ip for index in workers],
            },
            "auth": {"ssh_user": self.rack.user, "ssh_private_key": "~/key"},
            "file_mounts": self.mounts,
            "head_start_ray_commands": [
                "ray stop",
                f"{_START_HEAD} --autoscaling-config=~/ray_bootstrap_config.yaml",
            ],
            "worker_start_ray_commands": ["ray stop", f"{_START} --address=$RAY_HEAD_IP:6379"],
        }
        self._desk.path("~/cluster.yaml").write_text(json.dumps(config))
        await self._ray("up", "--yes", *flags, "cluster.yaml")

    async def run(self, command):
        return await self._ray("exec", "cluster.yaml", command)

    async def down(self):
        await self._ray("down", "--yes", "cluster.yaml")

    async def _ray(self, *words):
        # With its default, the second autoscaler, Ray 2.61 may leave a worker out.
        env = f"{_SEALED} RAY_UP_enable_autoscaler_v2=0 RAY_AUTH_TOKEN={self.token}"
        return await asyncio.to_thread(self._desk.run, f"{env} ray {shlex.join(words)}")


class Floor(Contender):
    """Only the commands, over asyncssh, which connects faster than the `ssh` program."""

    name = "floor"

    def __init__(self, rack, token):
        super().__init__(rack, token)
        importlib.import_module("raycluster_sdk.runners.ssh.loading")
        self._connect = importlib.import_module("asyncssh").connect
        self._connections = {}
        self._running = []
        for host in rack:
            host.run(f"mkdir .ray; echo {token} >.ray/auth_token")
        # Without this file, a head asks the clouds' metadata services where it is.
        rack[0].run("echo {} >ray_bootstrap_config.yaml")

    async def up(self, workers):
        if self._running:
            await self._on_each(self._running, "true")
        else:
            await self._on(0, _START_HEAD)
            await self.swap(workers)

    async def swap(self, workers):
        new = [index for index in workers if index not in self._running]
        await self._on_each(new, f"{_START} --address={self.rack[0].ip}:6379")
        self._running = [0, *workers]

    async def run(self, command):
        return await self._on(0, command)

    async def down(self):
        await self._on_each(self._running, "ray stop")

    async def disconnect(self):
        while self._connections:
            _, connection = self._connections.popitem()
            connection.close()
            await connection.wait_closed()

    async def _on_each(self, indexes, command):
        await asyncio.gather(*(self._on(index, command) for index in indexes))

    async def _on(self, index, command):
        if index not in self._connections:
            self._connections[index] = await self._connect(
                self.rack[index].ip,
                username=self.rack.user,
                client_keys=[self.rack.key],
                known_hosts=None,
            )
        return (await self._connections[index].run(command, check=True)).stdout
