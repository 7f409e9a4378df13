"""Which of a host's addresses Ray uses."""

from __future__ import annotations

import ipaddress

from raycluster_sdk.config.hosts import Login, is_loopback


def ray_address(login: Login, facts: dict[str, str]) -> str:
    """Ray's address: the given one, else the one that SSH arrived at, which holds behind NAT."""
    resolved = facts.get("resolved", "").split()[:1]
    if login.ray_ip:
        return resolved[0] if resolved else login.ray_ip
    arrived = [each.removeprefix("::ffff:") for each in facts["ssh"].split()[2:3]]
    written = [login.address] if is_ip(login.address) else []
    known = [*arrived, *written, *resolved]
    # Like Ray, take a name's IPv4 address where it has one.
    outward = sorted(
        (each for each in known if not is_loopback(each)),
        key=lambda each: ":" in each and not written,
    )
    return (outward or known or [login.address])[0]


def host_fingerprint(login: Login, address: str, facts: dict[str, str]) -> str:
    """One machine may hold several nodes, at loopback addresses or each with its own `ray_ip`."""
    if is_loopback(address):
        return f"{facts['machine']} {address} {facts['ssh'].split()[3:]}"
    return f"{facts['machine']} {address if login.ray_ip else ''}"


def is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
