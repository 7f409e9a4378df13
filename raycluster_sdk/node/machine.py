"""A machine as its source lists it, and the share of it that Ray gets."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping

import attrs

from raycluster_sdk.config.hosts import Login
from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.model.lease import Lease
from raycluster_sdk.model.spec import Settings
from raycluster_sdk.runners.protocol import CommandRunner

Connect = Callable[[Login, AuthConfig], CommandRunner]

_FLAGS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"}
# Ray's own share of the memory for its object store, and the least and the most that it takes.
_STORE_SHARE, _SMALLEST_STORE, _LARGEST_STORE = 0.3, 75 * 2**20, 200 * 10**9


@attrs.frozen(kw_only=True)
class Machine(Lease):
    """A machine that a node holds, waits for, or has lost.

    Attributes:
        id: What the source calls the machine or the request, such as a host's name or `job 12`.
            It is shown to people, and tells one machine from another.
        pending: Why the machine has not come yet; empty once it has.
        lost: Why the machine is gone; empty while it is there. It is still released.
        outdated: Why the machine is not what the config asks for. `up` moves the node.
        expiring: Why the machine is about to be taken away. `up` and `watch` move a worker.
        seconds_left: How long the node may keep the machine; None if there is no limit.
        blocked: Why a pending machine will never come as it was asked for. `up` does not wait.
        silent: Why the source cannot reach a machine that the node may still have. The node then
            counts as unreachable and is not contacted, and only `forget` releases the machine.
        ended: Why the cluster is not meant to run any more. Only `up` then starts a node.
        runs_as: The node's name on the machine, if it is listed under another because it has been
            made anew elsewhere.
        host: Where to log in, as `[user@]host[:port]` with the config's `auth`, or as a `Login`.
            A machine that is neither pending nor lost needs it.
        disposable: Releasing ends all that runs there, so `down` releases it even if it does not
            answer.
        released: `release` has begun, so a `watch` does not take the machine's end for a loss.
        is_job: The machine is a batch job, which ends with its host. Nothing is set up there to
            come back from a reboot.
        given_back: For a `lost` machine that its supervisor released, when and why.
        saved_logs: For a `lost` Slurm job, where its login node has a copy of Ray's logs.
        release_command: Bash that gives the machine back when it is run on it, with no credential
            of the caller's. A cluster that ends itself runs it; without it, the machine is kept.
        hold_test: Bash that fails on the machine if it is no longer the node's. A supervisor runs
            it before it starts Ray again.
        connect: Makes the way to run commands there, in place of SSH. It is called once for each
            `id`, and the provider closes what it returns.
        connect_via: The same, for a machine behind an SSH host. It is given a function from a
            `Login` and the config's `auth` to a runner, and may be called on another thread.
        measure: Tells what Ray may use, where that is less than the whole machine: any of `CPU`,
            `GPU`, `memory` in bytes with the object store included, and a bound on
            `object_store_memory`.
        set_down: Stores whether the cluster is to stay down, which the source then lists as
            `ended`. It is called on one of the machines, under the lock: before `down` stops
            anything, and when `up` follows. Without it, only the nodes' records say so.
        is_engine: The node is a container on the config's engine, and has no host. An engine has
            room for any node, so if the head is listed with one, no node acquires a machine.
    """

    connect: Callable[[], CommandRunner] | None = attrs.field(default=None, eq=False, repr=False)
    connect_via: Callable[[Connect], CommandRunner] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    measure: Callable[[CommandRunner], Awaitable[Mapping[str, float]]] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    set_down: Callable[[bool], Awaitable[None]] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    is_engine: bool = False


def within(settings: Settings, share: Mapping[str, float]) -> Settings:
    """Settings that give Ray this share of the machine, as far as they do not say otherwise."""
    amounts = {name: int(share[name]) for name in _FLAGS if name in share}
    params = {}
    if "memory" in amounts:
        most = min(_LARGEST_STORE, share.get("object_store_memory", _LARGEST_STORE))
        store = int(max(_SMALLEST_STORE, min(amounts["memory"] * _STORE_SHARE, most)))
        with contextlib.suppress(KeyError, ValueError):
            store = int(float(str(settings.start_params["object-store-memory"])))
        params["object-store-memory"] = store
        amounts["memory"] = max(amounts["memory"] - store, 1)
    params |= {_FLAGS[name]: amount for name, amount in amounts.items()}
    # Flags do not reach a user's own start command, whereas `resources` do.
    forced = {name: float(n) for name, n in amounts.items()} if settings.start_commands else {}
    return attrs.evolve(
        settings,
        start_params={**params, **settings.start_params},
        resources={**forced, **settings.resources},
    )
