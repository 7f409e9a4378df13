"""The test's cable to a rack: counting what it carries, and making it slow."""

import contextlib
from pathlib import Path

from tests.support.rack_network import call


def bytes_sent(rack):
    """All that this machine has sent to the rack, with the headers."""
    return int(Path(f"/sys/class/net/{rack.network.name}/statistics/tx_bytes").read_text())


@contextlib.contextmanager
def slow_uplink(rack, megabits):
    """Limit what this machine sends to all hosts together. Hosts reach each other as before.

    The limit sits on a further cable inside the switch's namespace, not on this machine's own.
    """
    network = rack.network
    for command in (
        "link add edge up type bridge mcast_snooping 0",
        "link add near type veth peer name far",
        "link set near master edge up",
        "link set far master switch up",
        "link set uplink master edge",
    ):
        network.configure(command)
    try:
        limit = f"qdisc add dev near root tbf rate {megabits}mbit burst 128kb latency 100ms"
        call("nsenter", f"--net={network.namespace}", "tc", *limit.split())
        yield
    finally:
        for command in ("link set uplink master switch", "link delete near", "link delete edge"):
            network.configure(command)
