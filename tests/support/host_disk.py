"""The files of a new host: this machine's, under an overlay that takes every change."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from tests.support.rack_network import SYSTEM_PATH

USER = "ops"
UID = 1500
# The one folder that a rack's hosts have in common. It belongs to the user.
SHARED = "/mnt/shared"
LOGIN_PATH = f"{sysconfig.get_path('scripts')}:{SYSTEM_PATH}"
# Kept beside the overlay, so that the test can read and write them directly.
OWN_FOLDERS = {
    "/home": 0o755,
    "/root": 0o700,
    "/tmp": 0o1777,
    "/var/tmp": 0o1777,
    "/var/log": 0o755,
    "/var/lib/docker": 0o710,
}
SSHD_CONFIG = f"""\
HostKey /etc/ssh/host_key
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv PATH={LOGIN_PATH}
Subsystem sftp internal-sftp
"""
_DOCKERD = {
    "storage-driver": "overlay2",
    "iptables": False,
    "exec-opts": ["native.cgroupdriver=cgroupfs"],
}


def python_folders():
    """Where the running Python and its packages live, unless that is the system itself."""
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    return sorted(prefixes - {"/", "/usr", "/usr/local"})


def own_folder(disk, folder):
    return disk / folder.strip("/").replace("/", "-")


def make_home(parent, public_key):
    home = parent / USER
    (home / ".ssh").mkdir(mode=0o700, parents=True)
    (home / ".ssh/authorized_keys").write_text(public_key)
    for path in (home, *home.rglob("*")):
        os.chown(path, UID, UID)


def make_disk(disk, name, homes, etc_hosts, host_key):
    for folder in ("changes/etc/ssh", "changes/etc/docker", "work", "mounted"):
        (disk / folder).mkdir(parents=True)
    for folder, mode in OWN_FOLDERS.items():
        own_folder(disk, folder).mkdir()
        own_folder(disk, folder).chmod(mode)
    files = {
        "hostname": f"{name}\n",
        "hosts": etc_hosts,
        "resolv.conf": "",
        "profile": f"export PATH={LOGIN_PATH}\n",
        "passwd": _system_entries("passwd") + f"{USER}:x:{UID}:{UID}::/home/{USER}:/bin/bash\n",
        "group": _system_entries("group") + f"docker:x:{UID + 1}:{USER}\n{USER}:x:{UID}:\n",
        "shadow": f"root:*:20000::::::\n{USER}:*:20000::::::\n",
        "gshadow": f"root:*::\ndocker:*::{USER}\n{USER}:*::\n",
        "ssh/sshd_config": SSHD_CONFIG,
        "docker/daemon.json": json.dumps(_DOCKERD),
    }
    for path, text in files.items():
        (disk / "changes/etc" / path).write_text(text)
    shutil.copy(host_key, disk / "changes/etc/ssh/host_key")
    (disk / "fstab").write_text(_fstab(disk, homes))


def _system_entries(database):
    rows = [line.split(":") for line in Path("/etc", database).read_text().splitlines()]
    kept = [row for row in rows if not 1000 <= int(row[2]) < 60000]
    return "".join(":".join(row) + "\n" for row in kept if row[0] not in (USER, "docker"))


def _fstab(disk, homes):
    sources = {folder: own_folder(disk, folder) for folder in OWN_FOLDERS} | {"/home": homes}
    sources[SHARED] = disk.parent / "shared"
    mounts = [
        ("overlay", "", "overlay", f"lowerdir=/,upperdir={disk}/changes,workdir={disk}/work"),
        *((source, folder, "none", "bind") for folder, source in sources.items()),
        ("proc", "/proc", "proc", "rw"),
        ("sysfs", "/sys", "sysfs", "rw"),
        ("/sys/fs/cgroup", "/sys/fs/cgroup", "none", "rbind"),
        ("/dev", "/dev", "none", "bind"),
        ("devpts", "/dev/pts", "devpts", "newinstance,ptmxmode=666"),
        ("shm", "/dev/shm", "tmpfs", "mode=1777"),
        ("run", "/run", "tmpfs", "mode=755"),
        ("machine", "/run/machine", "tmpfs", "rw"),
        *((folder, folder, "none", "bind,ro") for folder in python_folders()),
    ]
    return "".join(
        " ".join(str(field).replace(" ", r"\040") for field in (source, f"{disk}/mounted{target}"))
        + f" {kind} {options},X-mount.mkdir 0 0\n"
        for source, target, kind, options in mounts
    )
