"""From the ways a config writes a host to one description of how to log in to it."""

from __future__ import annotations

import getpass
import ipaddress
import os
import re
from collections import Counter
from pathlib import Path

import attrs

from raycluster_sdk.config.model import DEFAULT_GROUP, ClusterConfig, Host

_TARGET = re.compile(
    r"(?:(?P<user>(?!-)[^\s:<>{}$]+)@)?"
    r"(?:\[(?P<bracketed>[\w:][\w:.%-]*)\]|(?P<plain>\w[\w.-]*))(?::(?P<port>[0-9]{1,5}))?"
    r"|(?:(?P<user6>(?!-)[^\s:<>{}$]+)@)?(?P<ipv6>[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%\w+)?)"
)


@attrs.frozen(kw_only=True)
class Login:
    """How to reach one host. None leaves a choice to `~/.ssh/config`. It holds no secret.

    Attributes:
        name: The node's name, which is the host as the config writes it.
        address: The host name, IP address or SSH alias to connect to.
        user: The login name.
        port: The SSH port.
        key: The path of the private key.
        jump_host: `[user@]host[:port]` of a host to connect through.
        ray_ip: The address that Ray uses, where it differs from `address`.
        group: The worker group.
        direct: The host is this machine, and commands run without SSH.
    """

    name: str
    address: str
    user: str | None = None
    port: int | None = None
    key: str | None = None
    jump_host: str | None = None
    ray_ip: str | None = None
    group: str = DEFAULT_GROUP
    direct: bool = False


def split_target(text: str) -> tuple[str | None, str, int | None]:
    """Split `[user@]host[:port]` into user, address and port, or raise ValueError."""
    match = _TARGET.fullmatch(text) if len(text) <= 512 and text.isprintable() else None
    # The text is not repeated, since a URL or `user:password@host` may hold a secret.
    if match is None:
        raise ValueError("expected one host, in the form [user@]host[:port]")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("the port must be from 1 to 65535")
    address = match["bracketed"] or match["plain"] or match["ipv6"]
    if ":" in address:
        try:
            ipaddress.IPv6Address(address)
        except ValueError:
            raise ValueError("expected [user@]host[:port], or a valid IPv6 address") from None
    return match["user"] or match["user6"], address, port


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def local_path(config: ClusterConfig, path: str) -> Path:
    """Start a relative path from the working directory or, failing that, the file's folder."""
    here = Path(os.path.expanduser(path))
    if config.base_dir and not os.path.exists(here) and os.path.exists(config.base_dir / here):
        return config.base_dir / here
    return here.absolute()


def standing_hosts(config: ClusterConfig) -> list[Login]:
    """The hosts that outlast the cluster: listed ones, a pool's, or Slurm's login node."""
    provider = config.provider
    if provider.type == "slurm" and provider.login is None:
        return [Login(name="this machine", address="localhost", direct=True)]
    others = (*provider.hosts, *filter(None, [provider.login]))
    return [*logins(config), *(login_to(config, host) for host in others)]


def logins(config: ClusterConfig) -> tuple[Login, ...]:
    """The head's login, then the workers' in list order. Empty where nodes are counted."""
    provider = config.provider
    if provider.head_ip is None:
        return ()
    found = [login_to(config, host) for host in (provider.head_ip, *provider.worker_ips)]
    proxy = config.auth.ssh_proxy_command
    # As under Ray's launcher, only the head needs to be within the caller's reach.
    only_head = bool(proxy) and not re.search("%[hn]", proxy or "")
    if provider.external_head_ip and (
        provider.use_external_head_ip or not provider.use_internal_ips
    ):
        only_head = True
        head = found[0]
        outside = login_to(config, provider.external_head_ip)
        user, _, port = split_target(provider.external_head_ip)
        found[0] = attrs.evolve(
            head,
            address=outside.address,
            user=user or head.user,
            port=port or head.port,
            ray_ip=head.ray_ip or head.address,
            direct=outside.direct and head.port is None and _is_me(user or head.user),
        )
    if only_head and not (found[0].direct or config.auth.jump_host):
        jump = target_of(found[0])
        found[1:] = [
            each if each.direct else attrs.evolve(each, jump_host=jump) for each in found[1:]
        ]
    # Hosts behind one address differ only by their ports.
    uses = Counter(login.name for login in found)
    return tuple(
        attrs.evolve(login, name=f"{login.name}:{login.port}")
        if uses[login.name] > 1 and login.port
        else login
        for login in found
    )


def worker_bounds(config: ClusterConfig) -> dict[str, tuple[int, int | None]]:
    """The least and the most workers of each group, the default group first. None is no bound."""
    pools, first = pool_sizes(config), written_initial_counts(config)
    bounds: dict[str, tuple[int, int | None]] = {}
    for group, (least, most) in written_counts(config).items():
        if pools is None:
            if most is None and config.provider.hosts:
                hosts = shared_hosts(config, group)
                size = len(hosts) - (set(shared_hosts(config, None)) <= set(hosts))
                most = max(size, least or 0, first.get(group, 0))
            bounds[group] = (least or 0, most)
        else:
            most = pools[group] if most is None else min(most, pools[group])
            least = first.get(group) if least is None else least
            bounds[group] = (most if least is None else min(least, most), most)
    return bounds


def initial_counts(config: ClusterConfig) -> dict[str, int]:
    """The size of each group before any `scale`."""
    first = written_initial_counts(config)
    return {
        group: first.get(group, least) if most is None else min(first.get(group, least), most)
        for group, (least, most) in worker_bounds(config).items()
    }


def written_initial_counts(config: ClusterConfig) -> dict[str, int]:
    """The `initial_count` of each group that has one."""
    counts = {name: group.initial_count for name, group in config.worker_groups.items() if group}
    counts[DEFAULT_GROUP] = config.initial_count
    return {name: count for name, count in counts.items() if count is not None}


def written_counts(config: ClusterConfig) -> dict[str, tuple[int | None, int | None]]:
    """Each group's `min_workers` and `max_workers` as the config gives them."""
    counts = {DEFAULT_GROUP: (config.min_workers, config.max_workers)}
    for name, group in config.worker_groups.items():
        if group and name != DEFAULT_GROUP:
            counts[name] = (group.min_workers, group.max_workers)
    return counts


def pool_sizes(config: ClusterConfig) -> Counter[str] | None:
    """How many hosts each group has, or None where nodes are counted."""
    if config.provider.head_ip is None:
        return None
    return Counter(
        (None if isinstance(host, str) else host.group) or DEFAULT_GROUP
        for host in config.provider.worker_ips
    )


def shared_hosts(config: ClusterConfig, group: str | None) -> list[Login]:
    """The hosts of a pool that a worker of `group` may take or, given None, the head.

    Those are the ones marked with its name, or else the unmarked ones. Failing both, the head
    takes any.
    """
    hosts = [login_to(config, host) for host in config.provider.hosts]
    for mark in (group or "head", DEFAULT_GROUP):
        if marked := [host for host in hosts if host.group == mark]:
            return marked
    return hosts if group is None else []


def login_to(config: ClusterConfig, written: str | Host) -> Login:
    name, host = (written, None) if isinstance(written, str) else (written.host, written)
    auth = config.auth
    user, address, port = split_target(name)
    user = user or (host.ssh_user if host else None) or auth.ssh_user
    port = port or (host.ssh_port if host else None) or auth.ssh_port
    key = (host.ssh_private_key if host else None) or auth.ssh_private_key
    return Login(
        name=name,
        address=address,
        user=user,
        port=port,
        key=key if key is None or key.startswith(("~", "/")) else str(local_path(config, key)),
        jump_host=auth.jump_host,
        ray_ip=host.ray_ip if host else None,
        group=(host.group if host else None) or DEFAULT_GROUP,
        direct=is_loopback(address)
        and port is None
        and not (auth.jump_host or auth.ssh_proxy_command)
        and _is_me(user),
    )


def target_of(login: Login) -> str:
    user, port = f"{login.user}@" if login.user else "", f":{login.port}" if login.port else ""
    return f"{user}[{login.address}]{port}" if ":" in login.address else user + login.address + port


def _is_me(user: str | None) -> bool:
    try:
        return user is None or user == getpass.getuser()
    except (KeyError, OSError):
        # A container may run us under an id that has no name.
        return False
