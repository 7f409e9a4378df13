"""Which of a host's addresses Ray uses, and which ports its processes have."""

from __future__ import annotations

import ipaddress
import itertools
import re
import sys
from collections.abc import Iterator, Mapping

from raycluster_sdk.config.hosts import Login, is_loopback, split_target
from raycluster_sdk.model.network import Address, pick_address
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.node_shell import node_script

_MOST_PEERS = 3
# Bridges of container engines and virtual machines, which no other host can reach.
_PRIVATE_BRIDGES = ("docker", "br-", "podman", "cni", "virbr", "veth")


def network_script(spec: NodeSpec, login: Login | None) -> str:
    """The part of the facts script whose sections the functions here read."""
    name = login and (login.ray_ip or login.address)
    return node_script(
        "network",
        name="" if not name or _is_ip(name) else name,
        always="1" if login and login.ray_ip else "",
        peers=" ".join(itertools.islice(_peers(spec, login), _MOST_PEERS)) if login else "",
    )


def ray_address(spec: NodeSpec, login: Login, facts: Mapping[str, str]) -> str:
    """`ray_ip`, else the address on `ray.interface`, else the one that SSH arrived at.

    A host that lacks the interface gets the last of these, so that it can still be taken down.
    """
    address = _login_address(login, facts)
    if login.ray_ip:
        return address
    addresses = own_addresses(facts)
    if spec.settings.interface and (picked := pick_address(addresses, spec.settings.interface)):
        return picked.ip
    # A scheduler's name for a machine may mean nothing on the machine itself.
    if not _is_ip(address) and _is_name(login):
        return next(iter(_outward(addresses, facts)), address)
    if not is_loopback(address):
        return address
    # Debian gives a machine's own name the address 127.0.1.1, which is of no use to other hosts.
    routes = facts.get("peers", "")
    sources = [each for each in re.findall(r"\bsrc (\S+)", routes) if not is_loopback(each)]
    if not sources and ("unknown" in routes or (facts.get("resolved") and _is_name(login))):
        sources = _outward(addresses, facts)
    return sources[0] if sources else address


def own_addresses(facts: Mapping[str, str]) -> tuple[Address, ...]:
    """The node's addresses, without link-local ones."""
    found = [
        Address(ip, interface)
        for interface, ip in re.findall(r"(?m)^\d+: (\S+)\s+inet6? ([^\s/]+)", facts["addresses"])
    ]
    for ip in dict.fromkeys(re.findall(r"-- (\S+)", facts.get("local", ""))):
        routes = (name for name, net in _routes(facts) if ipaddress.ip_address(ip) in net)
        found.append(Address(ip, "lo" if is_loopback(ip) else next(routes, "")))
    for row in map(str.split, facts.get("local6", "").splitlines()):
        found.append(Address(str(ipaddress.IPv6Address(int(row[0], 16))), row[-1]))
    return tuple(each for each in found if not ipaddress.ip_address(each.ip).is_link_local)


def interface_of(address: str, facts: Mapping[str, str]) -> str:
    """The name of the interface that has this address; empty if none has, as behind NAT."""
    if is_loopback(address):
        return "lo"
    ip = str(ipaddress.ip_address(address)) if _is_ip(address) else address
    return next((each.interface for each in own_addresses(facts) if each.ip == ip), "")


def host_fingerprint(login: Login, facts: Mapping[str, str]) -> str:
    """One machine may hold several nodes, at loopback addresses or each with its own `ray_ip`."""
    address = _login_address(login, facts)
    if is_loopback(address):
        return f"{facts['machine']} {address} {facts['ssh'].split()[3:]}"
    return f"{facts['machine']} {address if login.ray_ip else ''}"


def listening_ports(facts: Mapping[str, str], section: str) -> tuple[int, ...]:
    """The ports on which a process listens, given the section that lists its open files."""
    held = set(re.findall(r"socket:\[(\d+)]", facts.get(section, "")))
    rows = [row for row in map(str.split, facts["ports"].splitlines()) if len(row) > 9]
    return tuple(sorted({int(row[1][-4:], 16) for row in rows if row[9] in held}))


def _login_address(login: Login, facts: Mapping[str, str]) -> str:
    """The given address, else the one that SSH arrived at, which holds behind NAT."""
    resolved = facts.get("resolved", "").split()[:1]
    if login.ray_ip:
        return resolved[0] if resolved else login.ray_ip
    arrived = [each.removeprefix("::ffff:") for each in facts["ssh"].split()[2:3]]
    written = [login.address] if _is_ip(login.address) else []
    known = [*arrived, *written, *resolved]
    # Like Ray, take a name's IPv4 address where it has one.
    outward = sorted(
        (each for each in known if not is_loopback(each)),
        key=lambda each: ":" in each and not written,
    )
    return (outward or known or [login.address])[0]


def _peers(spec: NodeSpec, login: Login) -> Iterator[str]:
    provider = spec.config.provider
    # The bound keeps a cluster of loopback addresses from costing a full pass for each node.
    for host in filter(None, (provider.head_ip, *provider.worker_ips[:100])):
        name = host if isinstance(host, str) else host.ray_ip or host.host
        address = split_target(name)[1]
        if address != login.address and not is_loopback(address):
            yield address


def _outward(addresses: tuple[Address, ...], facts: Mapping[str, str]) -> list[str]:
    """The addresses that other hosts may reach: IPv4 first, and that of the default route."""
    default = {name for name, net in _routes(facts) if net.prefixlen == 0}
    usable = [
        each
        for each in addresses
        if not is_loopback(each.ip)
        and (each.interface in default or not each.interface.startswith(_PRIVATE_BRIDGES))
    ]
    usable.sort(key=lambda each: (":" in each.ip, each.interface not in default))
    return [each.ip for each in usable]


def _routes(facts: Mapping[str, str]) -> list[tuple[str, ipaddress.IPv4Network]]:
    """The rows of /proc/net/route, the narrowest first."""
    rows = [
        (row[0], int(row[1], 16).to_bytes(4, sys.byteorder), int(row[7], 16).bit_count())
        for row in map(str.split, facts["routes"].splitlines()[1:])
    ]
    rows.sort(key=lambda row: -row[2])
    return [(name, ipaddress.IPv4Network((ip, bits), strict=False)) for name, ip, bits in rows]


def _is_name(login: Login) -> bool:
    return not _is_ip(login.address) and not is_loopback(login.address)


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
