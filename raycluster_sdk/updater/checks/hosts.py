"""What a node's facts and state mean for Ray on that node."""

from __future__ import annotations

from collections.abc import Iterator

from raycluster_sdk.config.network import parse_port_range
from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.facts import HostFacts
from raycluster_sdk.model.network import pick_address
from raycluster_sdk.model.state import Node

_GIB = 2**30
_LEAST_DISK = _GIB
_LEAST_OPEN_FILES = 8192
_MOST_SKEW_S = 5
# Ray's share of the free memory for its object store, and the most that it takes unasked.
_STORE_SHARE, _LARGEST_STORE = 0.3, 200 * 10**9


def address(node: Node) -> list[Finding]:
    """There is none to report for a container that does not exist yet."""
    name, state, wanted = node.name, node.state, node.spec.settings.interface
    applies = (
        wanted and node.has_host and state.addresses and not (node.login and node.login.ray_ip)
    )
    if wanted and applies and not pick_address(state.addresses, wanted):
        has = ", ".join(f"{x.ip} ({x.interface})" for x in state.addresses if x.interface != "lo")
        message = (
            f"it has no address on ray.interface ({wanted}), only {has or 'loopback ones'}. Bring"
            " the interface up, name a subnet if the hosts' interfaces differ, or give this host a"
            " ray_ip"
        )
        return [Finding(name, False, "address", message)]
    on = f" on {state.interface}" if state.interface else ""
    message = f"Ray's address is {state.address}{on}"
    return [Finding(name, True, "address", message)] if state.address else []


def tools(node: Node, facts: HostFacts) -> Finding:
    if missing := ", ".join(facts.missing_tools):
        message = (
            f"{missing} not found. Install coreutils, findutils, grep, sed, tar and util-linux"
        )
        return Finding(node.name, False, "tools", message)
    return Finding(node.name, True, "tools", "bash, tar and the other needed tools are there")


def room(node: Node, facts: HostFacts) -> Iterator[Finding]:
    """Disk, shared memory and the limit on open files."""
    name, settings = node.name, node.spec.settings
    places = {"the home folder": facts.free_in_home, "the temporary folder": facts.free_in_temp}
    free = {place: size for place, size in places.items() if size is not None}
    if free:
        ok = min(free.values()) >= _LEAST_DISK
        message = ", ".join(f"{_size(size)} free in {place}" for place, size in free.items())
        advice = ". Make room, or point RAY_TMPDIR at a larger disk; Ray logs and spills there"
        yield Finding(name, ok, "disk", message + ("" if ok else advice))
    shm, memory = facts.free_shm, facts.free_memory or 0
    # A new container gets a /dev/shm of its own, which the host's says nothing about.
    if shm is not None and (not settings.image or node.state.container_runs):
        given = str(settings.start_params.get("object-store-memory", ""))
        store = int(given) if given.isdecimal() else min(memory * _STORE_SHARE, _LARGEST_STORE)
        # A running node's store already takes up its room.
        ok = shm >= store or node.state.raylet is not None
        advice = (
            f", and Ray's object store wants {_size(store)}. Enlarge /dev/shm (--shm-size in a"
            " container), or lower object-store-memory in the start params"
        )
        yield Finding(name, ok, "shm", f"{_size(shm)} free in /dev/shm{'' if ok else advice}")
    if facts.open_files is not None:
        ok, limit = (
            facts.open_files >= _LEAST_OPEN_FILES,
            str(facts.open_files).replace("inf", "unlimited"),
        )
        advice = (
            f", and Ray needs {_LEAST_OPEN_FILES} or more under load. Raise `nofile` in"
            " /etc/security/limits.conf, or with --ulimit in a container"
        )
        message = f"the hard limit on open files is {limit}{'' if ok else advice}"
        yield Finding(name, ok, "open files", message)


def kernel_ports(node: Node, facts: HostFacts) -> Iterator[Finding]:
    """An overlap is no problem as such, since it only makes a start fail now and then."""
    if (written := node.spec.settings.port_range) and facts.kernel_ports:
        span, low, high = parse_port_range(written), facts.kernel_ports[0], facts.kernel_ports[-1]
        if span[0] <= high and low <= span[-1]:
            message = (
                f"ray.port_range overlaps the ports that the kernel hands out ({low}-{high}), so"
                " an outgoing connection may take one that Ray needs. Move the range outside them"
            )
            yield Finding(node.name, True, "ports", message)


def gpus(node: Node, facts: HostFacts) -> Finding:
    settings, seen = node.spec.settings, len(facts.gpus)
    if facts.gpu_error:
        message = f"nvidia-smi fails: {facts.gpu_error}. Repair the driver, or reboot"
        return Finding(node.name, False, "gpus", message)
    models = dict.fromkeys(facts.gpus)
    message = f"nvidia-smi lists {seen} ({', '.join(models)})" if seen else "no NVIDIA GPU is seen"
    given = str(settings.resources.get("GPU", settings.start_params.get("num-gpus", 0)))
    wanted = int(whole) if (whole := given.partition(".")[0]).isdecimal() else 0
    if wanted > seen:
        message += (
            f", but the config gives the node {wanted}. Check the driver and, in a container,"
            " --gpus in run_options; ignore this for GPUs of another make"
        )
    return Finding(node.name, wanted <= seen, "gpus", message)


def clock_offset(facts: HostFacts, asked: float, answered: float) -> tuple[float, float] | None:
    """The least and the most by which a node's clock, read in whole seconds, is ahead of ours."""
    return None if facts.time is None else (facts.time - answered, facts.time + 1 - asked)


def clock(name: str, offset: tuple[float, float], other: tuple[float, float], of: str) -> Finding:
    """Compares two results of `clock_offset`. A slow answer never counts as skew."""
    ahead, behind = offset[0] - other[1], other[0] - offset[1]
    if max(ahead, behind) <= _MOST_SKEW_S:
        return Finding(name, True, "clock", f"its clock agrees with {of}")
    skew = f"{max(ahead, behind):.0f} s {'ahead of' if ahead > 0 else 'behind'}"
    advice = "Turn on time synchronization on both (`timedatectl set-ntp true`)"
    return Finding(name, False, "clock", f"its clock is {skew} {of}. {advice}")


def _size(size: float) -> str:
    return f"{size / _GIB:.1f} GiB" if size >= _GIB else f"{size / 2**20:.0f} MiB"
