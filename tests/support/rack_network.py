"""A rack's share of this machine: a subnet, a switch and a folder, claimed with a file lock."""

import contextlib
import fcntl
import ipaddress
import json
import os
import shutil
import subprocess
from pathlib import Path

RACKS = Path("/var/tmp/raycluster-test-racks")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PREFIXES = ("10.213", "172.29", "192.168")


def call(*argv, input=None, check=True):
    done = subprocess.run(
        [str(word) for word in argv],
        input=input or "",
        capture_output=True,
        text=True,
        env={"PATH": SYSTEM_PATH},
    )
    if check and done.returncode:
        raise RuntimeError(f"{argv} failed with status {done.returncode}: {done.stderr}")
    return done.stdout


def remove_cgroups(pattern):
    """Docker leaves its control groups behind when it is killed."""
    base = Path("/sys/fs/cgroup")
    for top in (*base.glob(pattern), *base.glob(f"*/{pattern}")):
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


class Network:
    """The bridge has a namespace of its own, out of reach of this machine's firewall rules.

    That namespace, and with it this machine's cable to it, ends with the test process.
    """

    def __init__(self):
        self._lock = self._switch = None

    def open(self):
        RACKS.mkdir(mode=0o700, exist_ok=True)
        for folder in RACKS.glob("rack*"):
            if lock := _try_lock(folder.name):
                with lock:
                    _clear(folder.name)
        self._claim()
        self.folder.mkdir()
        self._switch = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._switch.stdout.readline()
        self.namespace = f"/proc/{self._switch.pid}/ns/net"
        cable = f"""link add {self.name} type veth peer name uplink netns {self._switch.pid}
            address add {self.ip(1)}/24 dev {self.name}
            address add {self.ipv6(1)}/64 dev {self.name} nodad
            link set {self.name} up
        """.strip()
        call("ip", "-batch", "-", input=cable + "\n")
        self.configure("link add switch up type bridge mcast_snooping 0")
        self.configure("link set uplink master switch up")

    def close(self):
        if self._switch:
            self._switch.kill()
            self._switch.communicate()
        if self._lock:
            with self._lock:
                _clear(self.name)
        self._lock = self._switch = None

    def ip(self, number):
        return f"{self._prefix}.{self._slot}.{number}"

    def ipv6(self, number):
        return f"fd52:6163:6b00:{self._slot}::{number}"

    def configure(self, command, check=True):
        call("nsenter", f"--net={self.namespace}", "ip", *command.split(), check=check)

    def _claim(self):
        routes = json.loads(call("ip", "-4", "-json", "route", "show", "table", "all"))
        used = [ipaddress.ip_network(r["dst"], False) for r in routes if r["dst"] != "default"]
        for prefix in _PREFIXES:
            for offset in range(250):
                slot = (os.getpid() + offset) % 250 + 1
                subnet = ipaddress.ip_network(f"{prefix}.{slot}.0/24")
                if not any(map(subnet.overlaps, used)) and (lock := _try_lock(f"rack{slot}")):
                    self._lock, self._prefix, self._slot = lock, prefix, slot
                    self.name = f"rack{slot}"
                    self.folder = RACKS / self.name
                    if self.folder.exists():
                        _clear(self.name)
                    return
        raise RuntimeError("this machine has no private subnet left for a rack")


def _try_lock(name):
    lock = (RACKS / f"lock-{name}").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _clear(name):
    call("ip", "link", "delete", name, check=False)
    remove_cgroups(f"raycluster-test-{name}-*")
    shutil.rmtree(RACKS / name, ignore_errors=True)
