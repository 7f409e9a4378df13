"""Builds by the real scripts, in subprocesses of this machine. No Ray is started."""

import asyncio
import platform
import shutil
import subprocess

import pytest

from raycluster_sdk import CommandError
from raycluster_sdk.model.python_env import Environment, Pins, Sources
from raycluster_sdk.node import uv
from raycluster_sdk.updater.decide.resolve import Layout, LocalFiles
from tests.python_env import tools
from tests.support.clusters import hosts

PYTHON = platform.python_version()


class Host(tools.Host):
    def __init__(self, name, wheels, home):
        self.wheels, self.section, self.variables = wheels, {}, {}
        super().__init__(name, home, self._layout("demo==1.0", PYTHON))

    def _layout(self, package, python):
        pins = Pins(group=None, request="", python=python, packages=(package, "ray==2.61.0"))
        sources = Sources(args=("--no-index",), folders=(str(self.wheels.folder),))
        built = Environment(pins=pins, requirements="\n".join(pins.packages), sources=sources)
        config = hosts(python_env=self.section, env=self.variables)
        return Layout(config, files=LocalFiles(python_envs={None: built}))

    async def build(self, package, python=PYTHON):
        self.layout = self._layout(package, python)
        await super().build()

    def builds(self):
        return self.output.text().count("Installed 2 packages")


@pytest.fixture
def nodes(wheels, home):
    wheels.add_hollow_ray()
    return [Host(name, wheels, home) for name in "hab"]


async def test_a_shared_home_builds_once_and_old_environments_are_pruned(nodes, wheels):
    head, worker, late = nodes
    await asyncio.gather(*(each.build("demo==1.0") for each in nodes))
    assert sum(each.builds() for each in nodes) == 1
    await asyncio.gather(*(each.switch() for each in nodes))
    await head.build("demo==2.0")
    assert await head.version() == "1.0"
    await head.switch()
    assert (await head.version(), await worker.version()) == ("2.0", "1.0")
    for version in ("3.0", "4.0", "5.0"):
        wheels.add("demo", version)
        await head.build(f"demo=={version}")
        await head.switch()
    kept = sorted(each.name for each in head.root.glob("env-*/lib/*/site-packages/demo-*"))
    assert kept == [f"demo-{n}.0.dist-info" for n in (1, 3, 4, 5)]
    before = head.builds()
    await head.build("demo==3.0")
    await head.switch()
    assert (await head.version(), await late.version(), head.builds()) == ("3.0", "1.0", before)


async def test_failures_leave_the_environment_in_use_alone(nodes, wheels):
    head = nodes[0]
    await head.build("demo==1.0")
    await head.switch()
    (wheels.folder / "demo-6.0-py3-none-any.whl").write_text("no archive")
    with pytest.raises(CommandError, match="uv pip install"):
        await head.build("demo==6.0")
    with pytest.raises(CommandError, match=r"uv python install 3\.99"):
        await head.build("demo==2.0", "3.99")
    assert "This node has no Python 3.99" in head.output.text()
    assert "UV_PYTHON_INSTALL_MIRROR" in head.output.text()
    (environment,) = head.root.glob("env-*")
    state = await head.state()
    assert (await head.version(), state.has_python_env) == ("1.0", True)
    assert state.python_envs == str(head.root)
    assert (state.architecture, f"2.{state.glibc}") == (platform.machine(), platform.libc_ver()[1])

    (environment / "bin/ray").unlink()
    assert not (await head.state()).has_python_env
    await head.build("demo==1.0")
    assert (await head.state()).has_python_env


@pytest.mark.parametrize("lost", ["space/one", "plain", "*.dist-info", "../../../bin/python"])
async def test_what_is_deleted_is_noticed_and_put_back_in_place(nodes, wheels, lost):
    head = nodes[0]
    names = ("space/one/__init__.py", "space/two/__init__.py", "plain/__init__.py")
    wheel = wheels.add("demo", "3.0", files=dict.fromkeys(names, "VERSION = 3"))
    await head.build("demo==3.0")
    await head.switch()
    (site,) = head.env.glob("lib/*/site-packages")
    (site / "theirs.py").write_text("")
    subprocess.run(f"rm -r {lost}", shell=True, cwd=site, check=True)
    assert not (await head.state()).has_python_env
    if "python" not in lost:
        wheel.rename(wheel.with_suffix(".away"))
        with pytest.raises(CommandError):
            await head.build("demo==3.0")
        assert await head.version("space.two") == "3"
        wheel.with_suffix(".away").rename(wheel)
    await head.build("demo==3.0")
    assert (await head.state()).has_python_env
    assert (await head.version("space.one"), await head.version("plain")) == ("3", "3")
    assert (site / "theirs.py").exists()


async def test_xdg_folders_take_what_is_new_and_the_home_keeps_what_it_has(nodes, home, tmp_path):
    head = nodes[0]
    await head.build("demo==1.0")
    shutil.rmtree(home / ".cache")
    with (home / ".bashrc").open("a") as file:
        file.write(f"export XDG_DATA_HOME={tmp_path}/login\n")
    await head.build("demo==1.0")
    await head.switch()
    assert (head.env.parent, head.builds()) == (head.root, 1)
    for base in ("login", "the config's"):
        await head.build("demo==2.0")
        await head.switch()
        root = tmp_path / base / "raycluster_sdk/python_envs/demo"
        assert (await head.version(), (await head.state()).python_envs) == ("2.0", str(root))
        assert await head.run("uv cache dir") == f"{root}/cache"
        head.variables = {"XDG_DATA_HOME": f"{tmp_path}/the config's"}
    assert not (home / ".cache").exists()
    head.variables = {"XDG_DATA_HOME": "/proc/none"}
    with pytest.raises(CommandError):
        await head.build("demo==2.0")
    assert "Set XDG_DATA_HOME in `env`" in head.output.text()


async def test_hosts_that_share_only_scratch_keep_each_others_environment(
    nodes, wheels, tmp_path, monkeypatch
):
    (tmp_path / "other").mkdir()
    first, other = nodes[0], Host("a", wheels, tmp_path / "other")
    first.variables = other.variables = {"XDG_DATA_HOME": f"{tmp_path}/scratch"}
    await first.build("demo==1.0")
    await first.switch()
    monkeypatch.setenv("HOME", str(other.home))
    for version in ("2.0", "3.0", "4.0"):
        wheels.add("demo", version)
        await other.build(f"demo=={version}")
        await other.switch()
    assert list(first.env.glob("lib/*/*/demo-1.0.dist-info"))


async def test_a_node_of_another_kind_gets_uv_from_the_index(wheels):
    wheels.add("uv", "1.0", files={"uv-1.0.data/scripts/uv": "for that kind"})
    sources = Sources(args=("--no-index",), folders=(str(wheels.folder),))
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    async with uv.program_for(other, sources) as program:
        assert program.read_text() == "for that kind"
    project = wheels.folder.parent
    (project / "uv.toml").write_text(f"no-index = true\nfind-links = [{wheels.folder.name!r}]")
    async with uv.program_for(other, Sources(args=("--no-editable",)), project) as program:
        assert program.read_text() == "for that kind"


async def test_the_advice_for_a_missing_python_fits_match_caller(nodes):
    head = nodes[0]
    head.section = {"match_caller": True}
    with pytest.raises(CommandError):
        await head.build("demo==1.0", "3.99.1")
    assert "Remove match_caller, set python_env.python" in head.output.text()
