"""A source that books hosts in a folder. Put the calls to your own system in its place."""

import asyncio
import fcntl
from collections.abc import Callable, Sequence
from pathlib import Path

from raycluster_sdk import ClusterBusyError, ClusterConfig, ConflictError
from raycluster_sdk.extending import HostSource, Machine, NodeSpec


class Bookings(HostSource):
    def __init__(self, folder: Path, hosts: Sequence[str]) -> None:
        self.folder, self.hosts = folder, hosts

    async def machines(self, config: ClusterConfig) -> dict[str, Machine]:
        booked = {path.name: path.readlink() for path in self.folder.iterdir() if path.is_symlink()}
        ours = {host: to for host, to in booked.items() if str(to.parent) == config.cluster_name}
        return {to.name: Machine(id=host, host=host) for host, to in ours.items()}

    async def acquire(self, specs: Sequence[NodeSpec], *, force: bool) -> None:
        free = [host for host in self.hosts if not (self.folder / host).is_symlink()]
        if len(free) < len(specs):
            raise ConflictError(f"{len(specs)} hosts are needed, and {len(free)} are free")
        for spec, host in zip(specs, free, strict=False):
            (self.folder / host).symlink_to(f"{spec.cluster}/{spec.name}")  # fails if it is taken

    async def release(self, spec: NodeSpec) -> None:
        if machine := (await self.machines(spec.config)).get(spec.name):
            (self.folder / machine.id).unlink()

    async def hold(self, spec: NodeSpec, holder: str, acquired: Callable[[], None]) -> None:
        path = self.folder / f"{spec.cluster}.lock"
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ClusterBusyError(spec.cluster, path.read_text()) from None
            path.write_text(holder)
            acquired()
            await asyncio.Event().wait()
