"""A node's addresses, and what `ray.interface` makes of them."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable

import attrs

from raycluster_sdk.config.network import parse_subnet


@attrs.frozen
class Address:
    """One of a node's IP addresses, and the network interface that has it."""

    ip: str
    interface: str


def pick_address(addresses: Iterable[Address], wanted: str) -> Address | None:
    """The first address on an interface or in a subnet; IPv4 where there is a choice."""
    subnet = parse_subnet(wanted)
    if subnet is None:
        found = [each for each in addresses if each.interface == wanted]
    else:
        found = [each for each in addresses if ipaddress.ip_address(each.ip) in subnet]
    return min(found, key=lambda each: ":" in each.ip, default=None)
