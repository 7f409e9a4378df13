"""A sealed rack of SSH hosts on this machine. The test reaches them; they reach nothing outside."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from raycluster_sdk.config.model import ClusterConfig
from tests.support import host_disk
from tests.support.host import Host
from tests.support.images import Images
from tests.support.needs import require
from tests.support.rack_network import SYSTEM_PATH, Network, call

SMALL_NODE = {"num-cpus": 1, "object-store-memory": 80 * 2**20}
_TOOLS = ("sshd", "ssh-keygen", "ip", "unshare", "nsenter", "setpriv", "pivot_root")


class Rack:
    """`with Rack(3) as rack:` gives `rack[0]` to `rack[2]`.

    Log in as `rack.user` with the key file `rack.key`. Hosts see the test at `rack.client_ip`.
    With `docker`, each host has an engine of its own that holds `rack.images`.
    The hosts' `/mnt/shared` is one folder, which the test finds at `rack.shared`.
    """

    user = host_disk.USER

    def __init__(self, n, docker=False, shared_home=False):
        self.docker = docker
        self.network = Network()
        self.hosts = []
        self.images = None
        self._size, self._shares_home = n, shared_home
        self._used = False

    def __enter__(self):
        require(sys.platform == "linux" and os.geteuid() == 0, "a rack needs root on Linux")
        for tool in (*_TOOLS, *(("dockerd", "docker") if self.docker else ())):
            require(shutil.which(tool, path=SYSTEM_PATH), f"a rack needs {tool}")
        require(call("unshare", "--net", "echo", check=False), "a rack needs to make namespaces")
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._on_all(Host.halt)
        finally:
            self.network.close()

    def __getitem__(self, index):
        return self.hosts[index]

    def __len__(self):
        return len(self.hosts)

    def reset(self):
        """Make every host as new, and choose a new cluster name."""
        self.cluster_name = f"test-{secrets.token_hex(3)}"
        if self.shared_homes:
            self._on_all(Host.halt)
            shutil.rmtree(self.shared_homes, ignore_errors=True)
            host_disk.make_home(self.shared_homes, self.public_key)
        self._empty_shared()
        self._on_all(Host.reset)

    @contextlib.contextmanager
    def lent(self):
        """New hosts for one test. They are halted afterwards, so that no Ray idles on."""
        if self._used:
            self.reset()
        self._used = True
        try:
            yield
        finally:
            self._on_all(Host.halt)

    def config(self, head=0, workers=(1, 2), **keys):
        """A config for these hosts. Nested dicts in `keys` are merged into the defaults."""
        return ClusterConfig.from_dict(self.config_dict(head, workers, **keys))

    def config_dict(self, head=0, workers=(1, 2), **keys):
        """A host is given by its index, or as a config writes it."""
        head, *workers = (self[h].ip if isinstance(h, int) else h for h in (head, *workers))
        defaults = {
            "cluster_name": self.cluster_name,
            "provider": {"type": "local", "head_ip": head, "worker_ips": workers},
            "auth": {"ssh_user": self.user, "ssh_private_key": self.key},
            "ray": {
                f"{role}_start_params": dict(SMALL_NODE)
                for role in ("head", "worker")
                if not keys.get(f"{role}_start_ray_commands")
            },
        }
        return _merged(defaults, keys)

    def etc_hosts(self):
        lines = "".join(f"{host.ip} {host.name}\n" for host in self)
        return f"127.0.0.1 localhost\n::1 ip6-localhost\n{lines}"

    def _build(self):
        self.network.open()
        folder = self.network.folder
        self.client_ip = self.network.ip(1)
        self.key = str(folder / "key")
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        self.public_key = (folder / "key.pub").read_text()
        self.shared_homes = folder / "homes" if self._shares_home else None
        self.image_store = folder / "images"
        self.hosts = [Host(self, index) for index in range(self._size)]
        self.shared = folder / "shared"
        self._empty_shared()
        if self.docker:
            self._stock_images()
        self.reset()

    def _empty_shared(self):
        shutil.rmtree(self.shared, ignore_errors=True)
        self.shared.mkdir()
        os.chown(self.shared, host_disk.UID, host_disk.UID)

    def _stock_images(self):
        """Build once and copy the store, so that an image has one id on every host."""
        first = self[0]
        if self.shared_homes:
            self.shared_homes.mkdir()
        first.reset()
        self.images = Images(self.network.folder, host=first)
        self.images.build_standard()
        first.halt()
        self.image_store.mkdir()
        parts = [first.path(f"/var/lib/docker/{part}") for part in ("image", "overlay2")]
        call("cp", "-a", *parts, self.image_store)

    def _on_all(self, action):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(action, self.hosts))


def _merged(base, changes):
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if both else value
    return merged
