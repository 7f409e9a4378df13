"""Trees on disk, and a node that is a folder on this machine."""

import functools
import os
import shutil
import stat
import subprocess

import attrs
import pytest

from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.files.ledger import CHECK_SCRIPT, accept_script, parse_check
from raycluster_sdk.files.mounts import sync
from raycluster_sdk.files.preview import preview
from raycluster_sdk.files.remote import assign
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.files.transfer import copy_between
from raycluster_sdk.model.tree import MountState
from raycluster_sdk.runners.process import ProcessRunner
from raycluster_sdk.runners.script import run_script
from tests.support.needs import require

_AS_PLAIN_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
# Each round of a random test runs dozens of processes.
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
ODD_NAMES = [
    "-",
    "-rf",
    "--help",
    "!",
    "(",
    " space ",
    "new\nline\n",
    "return\r",
    "back\\slash\\n\\",
    "quo'te\"s",
    "$(touch gotcha)`touch gotcha`",
    "*",
    "[a]",
    "%s%p",
    "a d b",
    "dot.",
    ".hidden",
    "end",
    "next",
    "é日本",
    os.fsdecode(b"\xff\x01\x1e"),
    "n" * 200,
]


def write(top, files):
    """Make files from text. A name that ends in a slash is a folder; `-> x` is a link."""
    top.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        elif content.startswith("-> "):
            path.symlink_to(content[3:])
        else:
            path.write_text(content)
    return top


def odd_tree(top):
    for name in ODD_NAMES:
        write(top, {name: "file", f"folders/{name}/{name}": "deep", f"links/{name}": f"-> {name}"})
    write(top, {"empty/": "", "nothing": "", "out": "-> /etc//passwd", "run.sh": "#!/bin/sh"})
    write(top, {"locked/inner/file": "x"})
    for name, mode in {"run.sh": 0o751, "locked/inner/file": 0o400, "locked/inner": 0o500}.items():
        (top / name).chmod(mode)
    (top / "locked").chmod(0o555)
    for name in ("run.sh", "empty", "locked"):
        os.utime(top / name, (1_000_000_000, 1_000_000_000))
    return top


def scramble(top, rng):
    """Make a few random edits, some of which change a name's kind."""
    for _ in range(rng.randrange(4)):
        path = top
        for part in rng.choices("ab", k=rng.randint(1, 3)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            path = path / part
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        kind = rng.choice(["file", "file", "folder", "link", "gone"])
        if kind == "file":
            path.write_text(rng.choice(["x", "y", "zz"]))
            path.chmod(rng.choice([0o644, 0o755]))
        elif kind == "folder":
            path.mkdir(rng.choice([0o755, 0o700]))
        elif kind == "link":
            path.symlink_to(rng.choice(["a", "..", "../b"]))


def contents(top):
    """The reverse of `write`, with every folder listed."""
    found = {}
    for path in top.rglob("*"):
        name = str(path.relative_to(top))
        if path.is_symlink():
            found[name] = f"-> {os.readlink(path)}"
        elif path.is_dir():
            found[name + "/"] = ""
        else:
            found[name] = path.read_text()
    return found


def snapshot(top):
    return {
        name: (content, stat.S_IMODE((top / name).lstat().st_mode))
        for name, content in contents(top).items()
    }


@functools.cache
def _can_be_a_plain_user():
    return shutil.which("unshare") and subprocess.run([*_AS_PLAIN_USER, "true"]).returncode == 0


class Runner(ProcessRunner):
    """Obeys file modes even as root, counts what it carries, and can cut its input short."""

    def __init__(self, prefix=None):
        super().__init__()
        self.calls = self.sent = self.received = 0
        self.cut_at = None
        if prefix is None and os.geteuid() == 0:
            require(_can_be_a_plain_user(), "needs a user namespace to give up root's powers")
            prefix = _AS_PLAIN_USER
        self.prefix = list(prefix or [])

    async def execute(self, argv, stdin, stdout, stderr):
        self.calls += 1

        async def source():
            async for chunk in stdin:
                if self.cut_at is not None and self.sent + len(chunk) > self.cut_at:
                    yield chunk[: self.cut_at - self.sent]
                    return
                self.sent += len(chunk)
                yield chunk

        async def sink(chunk):
            self.received += len(chunk)
            await stdout(chunk)

        return await super().execute([*self.prefix, *argv], source(), sink, stderr)


class Node:
    def __init__(self, home, state, runner=None, owner=None):
        self.home, self.state = home, state
        self.runner = runner or Runner()
        self.site = RemoteFilesystem(self.runner, "node-a", str(home), owner)
        self.trees, self.kept, self.notices = {}, (), []
        self.kept_dir = home.with_name(f"kept from {home.name}")

    async def sync(self, sources, **options):
        """Scan and sync; return the bytes of content sent."""
        self.trees = {target: await Scanner().scan(path) for target, path in sources.items()}
        return await self.send(self.trees, **options)

    async def send(self, trees, **options):
        progress = [(0, 0)]
        self.kept = await sync(
            self.site,
            str(self.state),
            trees,
            options.pop("on_progress", lambda *both: progress.append(both)),
            kept_dir=str(self.kept_dir),
            notice=self.notices.append,
            **options,
        )
        return progress[-1][0]

    async def copy_from(self, other, paths):
        state = self.state or self.kept_dir.with_name(f"state of {self.home.name}")
        folders = {"state_dir": str(state), "kept_dir": str(self.kept_dir)}
        self.kept = await copy_between(other.site, self.site, paths, **folders)

    async def run(self, script):
        script = "set -eu\n" + assign(state=self.state) + script
        return await run_script(self.runner, "node-a", "test", script)

    async def check(self):
        return parse_check(await self.run(CHECK_SCRIPT))

    async def preview(self, sources):
        """What a sync would do, as {target: {fate: first names}} without the empty ones."""
        trees = {target: await Scanner().scan(path) for target, path in sources.items()}
        states = await preview(self.site, str(self.state), trees, await self.check())
        return {
            target: fates
            for target, state in states.items()
            if (
                fates := {
                    k: list(v["first"])
                    for k, v in attrs.asdict(state.changes).items()
                    if v["count"]
                }
            )
        }

    async def accept(self, as_ours=False):
        await self.run(accept_script(as_ours=as_ours))

    async def assert_settled(self):
        expected = {target: MountState(tree.digest) for target, tree in self.trees.items()}
        assert await self.check() == expected
