"""Short ways to write configs and to read plans."""

import asyncio
import inspect

import attrs

from raycluster_sdk import ClusterConfig, CommandRunner, Provider
from raycluster_sdk.model.ray_api import RayApi
from raycluster_sdk.node.driver import NodeDriver


def hosts(workers="ab", head="h", **keys):
    """A fake cluster whose hosts are single letters."""
    provider = {"type": "fake", "head_ip": head, "worker_ips": list(workers)}
    return ClusterConfig.from_dict({"cluster_name": "demo", "provider": provider, **keys})


def counted(workers=2, image="app:1", **keys):
    """A fake cluster of containers."""
    basics = {"cluster_name": "demo", "provider": {"type": "fake"}, "docker": {"image": image}}
    return ClusterConfig.from_dict({**basics, "min_workers": workers, **keys})


def changed(config, **keys):
    """Nested dicts are merged into the section that they name."""
    old = config.to_dict()
    for key, value in keys.items():
        old[key] = {**old.get(key, {}), **value} if isinstance(value, dict) else value
    return attrs.evolve(ClusterConfig.from_dict(old), base_dir=config.base_dir)


def kinds(plan):
    return {action.node: str(action.kind) for action in plan.actions}


def reasons(plan, node):
    (action,) = (action for action in plan.actions if action.node == node)
    return [str(reason) for reason in action.reasons]


def steps(fake, node=None):
    """The calls that changed something, as `node step`, or as the steps of one node."""
    acts = [call for call in fake.calls if call.step not in ("observe", "versions", "hold", "save")]
    if node is None:
        return [f"{call.node} {call.step}" for call in acts]
    return [str(call.step) for call in acts if call.node == node]


async def node_ids(cluster):
    """Ray's id for each running node. It changes when the node restarts."""
    return {node.name: node.node_id for node in (await cluster.status()).nodes if node.node_id}


async def eventually(check, seconds=60):
    """Wait until a function, async or not, returns something true."""
    async with asyncio.timeout(seconds):
        while True:
            outcome = check()
            if outcome := await outcome if inspect.isawaitable(outcome) else outcome:
                return outcome
            await asyncio.sleep(0.02 if seconds <= 5 else 0.2)


def only_declared(target, protocol):
    """A proxy with nothing but the protocol's members, so that any peek behind it fails."""

    def forward(name):
        def driver(self, node):
            return only_declared(target.driver(node), NodeDriver)

        async def ray_api(self):
            return only_declared(await target.ray_api(), RayApi)

        def other(self, *args, **kwargs):
            return getattr(target, name)(*args, **kwargs)

        return {"driver": driver, "ray_api": ray_api}.get(name, other)

    assert protocol in (Provider, NodeDriver, CommandRunner, RayApi)
    members = {name: forward(name) for name in dir(protocol) if not name.startswith("_")}
    return type("Proxy", (), {"__slots__": (), **members})()
