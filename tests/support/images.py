"""Small images made from this machine's own programs, with nothing downloaded.

Python and Ray are not in them: a container mounts the test environment with `run_options`.
"""

import importlib.util
import io
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.support.host_disk import LOGIN_PATH, python_folders
from tests.support.rack_network import SYSTEM_PATH, call

_PROGRAMS = """
    bash sh find xargs tar gzip grep sed flock setsid getent hostname
    [ base64 basename cat chgrp chmod chown cksum comm cp cut date dd df dirname du echo env expr
    false head id install ln ls md5sum mkdir mkfifo mktemp mv nice nohup nproc od paste printenv
    printf pwd readlink realpath rm rmdir seq sha1sum sha256sum sleep sort split stat stty sync
    tac tail tee test timeout touch tr true truncate tty uname uniq wc whoami yes
"""
_NONROOT = "ray"
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nray:x:1000:100::/home/ray:/bin/bash\n",
    "etc/group": "root:x:0:\nusers:x:100:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


class Images:
    """`v1`, `v2` and `nonroot` name images; `run_options` are the mounts that Ray needs."""

    def __init__(self, folder, host=None):
        self._archive = Path(folder, "image.tar")
        self._host = host
        self._built = []
        self.repository = f"raycluster-test-{secrets.token_hex(4)}"
        self.v1, self.v2, self.nonroot = (f"{self.repository}:{t}" for t in ("v1", "v2", "nonroot"))
        self.run_options = [f"-v {shlex.quote(f'{path}:{path}:ro')}" for path in _python_mounts()]

    def build_standard(self):
        self.build(self.v1, "ENV IMAGE_TAG=v1", host=self._host)
        self.build(self.v2, "ENV IMAGE_TAG=v2", host=self._host)
        nonroot = ("ENV IMAGE_TAG=nonroot", f"USER {_NONROOT}", f"WORKDIR /home/{_NONROOT}")
        self.build(self.nonroot, *nonroot, host=self._host)

    def build(self, tag, *dockerfile_changes, host=None):
        """Make an image with a new id, on `host` or this machine's engine, and return its name.

        A `tag` without `:` or `/` is put in this object's own repository.
        """
        name = tag if re.search("[:/]", tag) else f"{self.repository}:{tag}"
        if not self._archive.exists():
            _write_root_filesystem(self._archive)
        changes = (f'ENV PATH="{LOGIN_PATH}"', 'CMD ["bash"]', *dockerfile_changes)
        argv = ["docker", "import", *(f"--change={change}" for change in changes), "-", name]
        with self._archive.open("rb") as archive:
            if host is not None:
                host.run(shlex.join(argv), "root", stdin=archive)
            else:
                done = subprocess.run(argv, stdin=archive, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                self._built += [name, done.stdout.strip()]
        return name

    def remove(self):
        """Remove what was built on this machine's engine."""
        if self._built:
            subprocess.run(["docker", "rmi", "--force", *self._built], capture_output=True)
        self._built = []


def _python_mounts():
    if sys.base_prefix in python_folders():
        return python_folders()
    return [*python_folders(), sysconfig.get_path("stdlib")]


def _write_root_filesystem(target):
    programs = {
        f"usr/bin/{name}": shutil.which(name, path=SYSTEM_PATH) for name in _PROGRAMS.split()
    }
    if sys.base_prefix not in python_folders():
        for name in ("python3", f"python{sysconfig.get_python_version()}", "python"):
            programs[f"{sys.base_prefix[1:]}/bin/{name}"] = sys.executable
    files = programs | {path[1:]: path for path in _libraries(programs.values())}
    folders = dict.fromkeys(("etc", "home", "run", "usr/bin", "usr/lib", "var"), 0o755)
    # Python may be mounted below /root, and every user has to get there.
    folders |= {"root": 0o711, "tmp": 0o1777, "var/tmp": 0o1777, f"home/{_NONROOT}": 0o755}
    with tarfile.open(target, "w", dereference=True) as archive:
        for name, mode in folders.items():
            owner = {"uid": 1000, "gid": 100} if name.startswith("home/") else {}
            archive.addfile(_entry(name, type=tarfile.DIRTYPE, mode=mode, **owner))
        archive.addfile(_entry("bin", type=tarfile.SYMTYPE, linkname="usr/bin"))
        for name, text in _FILES.items():
            archive.addfile(_entry(name, size=len(text)), io.BytesIO(text.encode()))
        for name, source in files.items():
            archive.add(source, name)


def _entry(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


def _libraries(programs):
    """The system libraries that the programs, Python's own modules and Ray link to."""
    binaries = [*programs, sys.executable]
    binaries += Path(sysconfig.get_path("stdlib"), "lib-dynload").glob("[!_]*.so")
    for module in ("ssl", "hashlib", "ctypes", "bz2", "lzma", "sqlite3", "uuid"):
        binaries += Path(sysconfig.get_path("stdlib"), "lib-dynload").glob(f"_{module}.*so")
    if ray := importlib.util.find_spec("ray"):
        package = Path(ray.origin).parent
        binaries += [*package.glob("_raylet*.so"), *package.glob("core/src/ray/raylet/raylet")]
    found = set(re.findall(r"(/\S+) \(0x", call("ldd", *binaries, check=False)))
    # Wheels may link to any of these, beside the C library.
    libc = next(Path(path) for path in found if "/libc.so" in path)
    for name in ("dl.so.2", "pthread.so.0", "rt.so.1", "util.so.1", "stdc++.so.6", "z.so.1"):
        found.add(str(libc.with_name(f"lib{name}")))
    mounted = tuple(f"{folder}/" for folder in python_folders())
    return sorted(path for path in found if os.path.exists(path) and not path.startswith(mounted))
