"""Parsers for `ray.port_range` and `ray.interface`, which a config keeps as text."""

from __future__ import annotations

import ipaddress
import re

# A head's services take about a dozen ports, and every worker process and driver takes one more.
MIN_PORTS = 32


def parse_port_range(text: str) -> range:
    """The ports of `LOW-HIGH`, both ends included. Raises ValueError for an unusable range."""
    match = re.fullmatch(r"([0-9]{1,9}) ?- ?([0-9]{1,9})", text)
    if match is None:
        raise ValueError("expected LOW-HIGH, such as 20000-20499")
    low, high = int(match[1]), int(match[2])
    if low > high:
        raise ValueError(f"write the lower port first, as in {high}-{low}")
    if low < 1024 or high > 65535:
        raise ValueError("Ray takes only ports from 1024 to 65535")
    ports = range(low, high + 1)
    if len(ports) < MIN_PORTS:
        raise ValueError(
            f"must hold at least {MIN_PORTS} ports, and holds {len(ports)}; Ray's services and "
            "each of its worker processes need one, so a few hundred are usual"
        )
    return ports


def parse_subnet(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    """The subnet that `ray.interface` gives, or None where it names an interface.

    Raises ValueError if it is neither.
    """
    try:
        subnet = ipaddress.ip_network(text, strict=False)
    except ValueError:
        if "/" in text:
            raise ValueError("is not a subnet such as 10.1.0.0/16 or fd00::/64") from None
        # Linux allows 15 characters in a name, and 127 in an alternative name.
        if not re.fullmatch(r"\w[\w.:@+-]{0,126}", text, re.ASCII):
            raise ValueError(
                "expected one interface's name, such as ib0, or a subnet such as 10.1.0.0/16"
            ) from None
        return None
    if "/" not in text:
        raise ValueError(
            "is a single address; give a subnet such as 10.1.0.0/16, or set that host's ray_ip"
        )
    return subnet
