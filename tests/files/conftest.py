import os
import shutil
import subprocess

import pytest

from tests.files.helpers import Node, Runner, write
from tests.support.needs import require


@pytest.fixture
def node(tmp_path):
    return Node(write(tmp_path / "my home", {}), tmp_path / "the 'state'")


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", {"a": "one", "sub/b": "two", "sub/deep/c": "three"})


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and a runner for which it holds 1 MiB."""
    disk = write(tmp_path / "disk", {})
    script = 'mount -t tmpfs -o size=1m none "$0" && echo ready && read _'
    require(shutil.which("unshare") and os.geteuid() == 0, "needs root and unshare")
    command = ["unshare", "--mount", "sh", "-c", script, disk]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        require(holder.stdout.readline(), "needs a mount namespace")
        yield disk, Runner(["nsenter", "--mount", f"--target={holder.pid}"])
