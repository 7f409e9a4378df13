"""Locked projects, built by the real scripts and compared with what `uv sync --frozen` makes."""

import asyncio
import contextlib
import functools
import hashlib
import http.server
import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from uv import find_uv_bin

from raycluster_sdk import CommandError, ConfigError
from tests.python_env.tools import Host, planned
from tests.support.clusters import eventually, hosts, kinds, reasons
from tests.support.drivers import model_of
from tests.support.index import BACKEND, OWN_BACKEND, Index

UV_BUILD = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
# These tell where and when a package was installed.
OF_THE_PLACE = ("RECORD", "direct_url.json", "uv_cache.json", "_raycluster_tools.pth")


def project(name, *needs, more=""):
    return (
        f'[project]\nname = "{name}"\nversion = "1.0"\nrequires-python = ">=3.11"\n'
        f"dependencies = {json.dumps(needs)}\n{more}"
    )


def index(name, more="explicit = true", table="tool.uv.index"):
    return f'[[{table}]]\nname = "{name}"\nurl = "<{name}>"\n{more}\n'


class World:
    """A public index, two others with the same names in them, and a project in `root`."""

    def __init__(self, folder, stack):
        self.folder, self.root = folder, folder / "caller/project"
        self.indexes = {
            name: stack.enter_context(Index(folder / name, hashes=name != "corp").served())
            for name in ("public", "cuda", "corp")
        }
        for name, each in self.indexes.items():
            for package in ("triton", "inhouse", "tool", "helper"):
                each.add(package, "1.0", files={f"{package}.py": f"VERSION = {name!r}"})
            each.add("torch", "2.0+cu" if name == "cuda" else "2.0", "triton")
        self.indexes["public"].add_hollow_ray()
        self.indexes["public"].add_source()
        self.env = {"UV_DEFAULT_INDEX": self.indexes["public"].url}

    def write(self, files, *, lock=True):
        for name, text in files.items():
            for key, each in self.indexes.items():
                text = text.replace(f"<{key}>", each.url)
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("<folder>", str(self.folder)))
        if lock:
            self.uv("lock")

    def uv(self, *args, at=".", **env):
        argv = [find_uv_bin(), *args, "-q", "--python", sys.executable]
        env = {**os.environ, **self.env, "UV_CACHE_DIR": str(self.folder / "cache"), **env}
        subprocess.run(argv, cwd=self.root / at, env=env, check=True)

    def config(self, at=".", env=None, **keys):
        section = {"project": self.root / at, "python": platform.python_version(), **keys}
        return hosts("", python_env=section, env={**self.env, **(env or {})})


@pytest.fixture
def world(tmp_path, wheels, monkeypatch, home):
    (home / "bin").mkdir()
    (home / "bin/uv").symlink_to(find_uv_bin())
    monkeypatch.delenv("UV_OFFLINE")
    with contextlib.ExitStack() as stack:
        yield World(tmp_path, stack)


def installed(env):
    (site,) = env.glob("lib/*/site-packages")
    return {
        str(file.relative_to(site)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in site.rglob("*")
        if file.is_file() and file.name not in OF_THE_PLACE and file.suffix != ".pyc"
    }


GROUPS = f"""
[dependency-groups]
dev = ["tool"]
cpu = ["torch"]
gpu = ["torch", "ray"]
[tool.uv]
default-groups = ["dev", "gpu"]
conflicts = [[{{group = "cpu"}}, {{group = "gpu"}}]]
sources.torch = [{{index = "cuda", group = "gpu"}}]
{index("cuda")}"""
MEMBERS = '[tool.uv.workspace]\nmembers = ["parts/*"]\n'
LIBRARY = {
    "../lib/pyproject.toml": project("lib", "tool", more=UV_BUILD),
    "../lib/src/lib/__init__.py": "",
}
# Each has the project's files, and then what else differs from the usual.
CASES = {
    "explicit indexes": (
        project("app", "ray", "torch", more='[tool.uv.sources]\ntorch = {index = "cuda"}\n')
        + index("cuda")
        + '[[tool.uv.index]]\nname = "off"\nurl = "http://127.0.0.1:9"\nexplicit = true\n',
        {"has": "torch-2.0+cu.dist-info"},
    ),
    "another build off Linux": (
        project("app", "ray", "torch")
        + """[tool.uv.sources]\ntorch = [{index = "cuda", marker = "sys_platform != 'linux'"}]\n"""
        + index("cuda"),
        {"has": "torch-2.0.dist-info"},
    ),
    "an index in uv.toml": (
        project("app", "ray", "inhouse"),
        {"files": {"uv.toml": index("corp", "", "index")}, "has": "inhouse.py"},
    ),
    "default groups": (project("app", "ray", more=GROUPS), {"has": "torch-2.0+cu.dist-info"}),
    "no dev": (
        project("app", "ray", more=GROUPS),
        {"args": ["--no-dev", "--frozen"], "has": "torch.py"},
    ),
    "only a group": (project("app", more=GROUPS), {"args": ["--only-group=gpu"], "has": "ray.py"}),
    "extra build dependencies": (
        project("app", "ray", "built")
        + '[tool.uv]\nextra-build-dependencies.built = ["helper"]\nconfig-settings.fast = "1"\n',
        {"has": "built.py"},
    ),
    "no build isolation": (
        project("app", "ray", "built", "helper")
        + '[tool.uv]\nno-build-isolation-package = ["built"]\n',
        {"has": "built.py"},
    ),
    "a member with an index of its own": (
        project("app", "tool", more=MEMBERS),
        {
            "at": "parts/one",
            "files": {
                "parts/one/pyproject.toml": project("one", "ray", "inhouse", more=UV_BUILD)
                + '[tool.uv.sources]\ninhouse = {index = "corp"}\n'
                + index("corp"),
                "parts/one/src/one/__init__.py": "",
            },
            "has": "inhouse.py",
        },
    ),
    "paths": (
        project("app", "ray", "lib", "inhouse", "triton", "helper")
        + '[tool.uv]\nfind-links = ["../../corp"]\n[tool.uv.sources]\n'
        + 'lib = {path = "../lib", editable = true}\n'
        + 'triton = {path = "<folder>/cuda/triton-1.0-py3-none-any.whl"}\n'
        + 'helper = {url = "<cuda>/helper-1.0-py3-none-any.whl"}\n',
        {"files": LIBRARY, "has": "lib/__init__.py"},
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_node_gets_the_files_that_uv_sync_gives(world, home, case):
    settings, other = CASES[case]
    at, args = other.get("at", "."), other.get("args", [])
    world.write({"pyproject.toml": settings, **other.get("files", {})})
    theirs = world.folder / "theirs"
    flags = dict.fromkeys(("--frozen", "--no-install-workspace", "--no-editable", *args))
    world.uv("sync", *flags, at=at, UV_PROJECT_ENVIRONMENT=str(theirs))
    host = Host("h", home, await planned(world.config(at, uv_args=args)))
    await host.build()
    await host.switch()
    assert installed(host.env) == installed(theirs)
    assert other["has"] in {part for x in installed(theirs) for part in (x, Path(x).parts[0])}
    shown = {pin.partition("==")[0].partition(" @")[0] for pin in host.environment.pins.packages}
    assert shown == {x.name.partition("-")[0] for x in theirs.glob("lib/*/*/*.dist-info")}
    assert not list(host.root.rglob("uv.lock"))


async def test_a_file_in_uv_args_reaches_the_node(world, home, monkeypatch):
    world.write({"pyproject.toml": project("app", "ray", "built")})
    (world.folder / "my.toml").write_text('extra-build-dependencies.built = ["helper"]\n')
    monkeypatch.chdir(world.folder)
    host = Host("h", home, await planned(world.config(uv_args=["--config-file", "my.toml"])))
    (world.folder / "my.toml").unlink()
    await host.build()
    await host.switch()
    assert "built.py" in installed(host.env)


async def test_other_files_under_the_same_version_are_a_change(world, running):
    plain = project("app", "ray", "triton", "lib") + '[tool.uv.sources]\nlib = {path = "../lib"}\n'
    world.write({"pyproject.toml": plain, **LIBRARY, "../lib/.gitignore": "*.log\n!kept.log\n"})
    cluster = await running(world.config())
    world.write({"pyproject.toml": plain + "[tool.ruff]\n", "../lib/a.log": "", "app.py": ""})
    shutil.copytree(world.root.parent, world.folder / "elsewhere")
    assert not await cluster.plan(world.config("../../elsewhere/project"))
    for edit in (
        {"../lib/kept.log": ""},
        {"pyproject.toml": plain + 'triton = {index = "cuda"}\n' + index("cuda")},
        {"uv.toml": 'config-settings.fast = "1"\n'},
    ):
        world.write(edit)
        plan = (await cluster.up(world.config())).plan
        assert kinds(plan) == {"h": "restart"}
        assert reasons(plan, "h")[0].startswith("python_env: (files and build settings)")


@pytest.mark.parametrize(
    "settings",
    ['find-links = ["URL"]', 'index = [{url = "URL", format = "flat", default = true}]'],
)
async def test_a_stale_lock_is_explained_when_packages_come_from_a_page_of_links(
    world, running, settings
):
    links = world.folder / "links"
    links.mkdir()
    for wheel in (world.folder / "public").rglob("*.whl"):
        shutil.copy(wheel, links)
    world.env = {} if "flat" in settings else {"UV_DEFAULT_INDEX": world.indexes["corp"].url}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=links)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            more = "[tool.uv]\n" + settings.replace("URL", url)
            world.write({"pyproject.toml": project("app", "ray", more=more)})
            cluster = await running(world.config())
            world.write({"pyproject.toml": project("app", "ray", "tool", more=more)}, lock=False)
            with pytest.raises(ConfigError, match="needs to be updated"):
                await cluster.plan()
        finally:
            server.shutdown()


async def test_bad_projects_are_refused_in_uvs_words(world, running):
    world.write({"pyproject.toml": project("app", "ray")})
    cluster = await running(world.config())
    for text, said in (
        (project("app", "ray", "tool"), "out of date; run `uv lock`(?s:.*)needs to be updated"),
        (project("app", "ray", more=GROUPS), "needs to be updated"),
        (project("app", "ray>3"), "No solution found"),
        ("[project", "TOML parse error"),
    ):
        world.write({"pyproject.toml": text}, lock=False)
        with pytest.raises(ConfigError, match=said):
            await cluster.up()
    world.write({"pyproject.toml": project("app", "tool")})
    with pytest.raises(ConfigError, match="the project lacks Ray"):
        await cluster.up()
    world.write({"pyproject.toml": project("app", "ray")})
    for keys, said in (
        ({"uv_args": ["--group", "nope"]}, "Group `nope` is not defined"),
        ({"uv_args": ["--only-binary", "ray"]}, "unexpected argument '--only-binary'"),
        ({"editable": True}, r"Give its pyproject.toml a \[build-system\]"),
    ):
        with pytest.raises(ConfigError, match=said):
            await cluster.up(world.config(**keys))
    (world.root / "uv.lock").unlink()
    with pytest.raises(ConfigError, match=r"has no uv\.lock"):
        await cluster.up()


async def test_flags_that_only_the_locking_had_make_no_lock_stale(world, connect):
    world.write({"pyproject.toml": project("app", "ray", "inhouse")}, lock=False)
    for flags in (["--index", world.indexes["corp"].url], ["--resolution", "lowest"]):
        world.uv("lock", *flags)
        assert "inhouse==1.0" in str(await connect(world.config()).plan())


async def test_a_login_reaches_the_index_and_a_refusal_is_uvs(world, home):
    settings = project("app", "ray", "inhouse") + index("corp", "")
    world.write({"pyproject.toml": settings})
    world.indexes["corp"].login = "me:hunter22"
    in_address = ["--index", world.indexes["corp"].url.replace("//", "//me:wrong-one@")]
    host = Host("h", home, await planned(world.config(uv_args=in_address)))
    with pytest.raises(CommandError, match="uv sync") as caught:
        await host.build()
    assert "401 Unauthorized" in host.output.text()
    assert "wrong-one" not in f"{host.output.text()} {caught.value} {host.environment!r}"
    assert not list(host.root.glob("env-*"))
    login = {"UV_INDEX_CORP_USERNAME": "me", "UV_INDEX_CORP_PASSWORD": "hunter22"}
    host = Host("h", home, await planned(world.config(env=login)))
    await host.build()
    await host.switch()
    assert await host.version("inhouse") == "corp"


async def test_a_version_from_git_is_sent_in_place_of_the_history(world):
    settings = project("built", "ray").replace('version = "1.0"', 'dynamic = ["version"]')
    lock = """
        version = 1
        requires-python = ">=3.11"
        [[package]]
        name = "built"
        source = {editable = "."}
        dependencies = [{name = "ray"}]
        [[package]]
        name = "ray"
        version = "2.61.0"
        source = {registry = "<public>"}
        wheels = [{url = "<public>/ray-2.61.0-py3-none-any.whl"}]
    """
    backend = '[build-system]\nrequires = ["hatch-vcs"]\nbuild-backend = "hatchling.build"\n'
    world.write({"pyproject.toml": settings + backend, "uv.lock": lock}, lock=False)
    commit = "git -c user.name=t -c user.email=t commit -qm x --allow-empty"
    names = set()
    for command, version in (
        (f"git init -q && {commit}", "0+untagged\n"),
        ("git tag v1.4.0", "1.4.0\n"),
        (commit, "1.4.0.post1+g"),
    ):
        subprocess.run(command, shell=True, cwd=world.root, check=True)
        environment = (await planned(world.config(editable=True))).files.python_envs[None]
        assert f"Version: {version}" in environment.project.texts["_/PKG-INFO"]
        names.add(environment.pins.name)
    assert len(names) == 1


async def test_editable_code_runs_from_its_mount(world, home, running, fake):
    settings = project("built", "ray", "one", "lib", more=OWN_BACKEND + MEMBERS)
    settings += (
        '[tool.uv.sources]\none = {workspace = true}\nlib = {path = "../lib", editable = true}\n'
    )
    world.write(
        {
            "pyproject.toml": settings,
            "backend.py": BACKEND,
            ".gitignore": ".env\n",
            ".env": "secret",
            "parts/one/pyproject.toml": project("one", more=UV_BUILD),
            "parts/one/src/one/__init__.py": "VERSION = 1",
            **LIBRARY,
        }
    )
    config = world.config(editable=True)
    host = Host("h", home, await planned(config))
    await host.build()
    await host.switch()
    code = home / ".local/share/raycluster_sdk/projects/demo"
    assert {x.source for x in host.environment.mounts.values()} == {
        world.root,
        world.root.parent / "lib",
    }
    shutil.copytree(world.root, code / "built", dirs_exist_ok=True)
    (code / "built/parts/one/src/one/__init__.py").write_text("VERSION = 22")
    assert (await host.version("one"), await host.version("generated")) == ("22", "generated")

    cluster = await running(config)
    world.write({"parts/one/src/one/__init__.py": "VERSION = 2", "../lib/src/lib/new.py": ""})
    assert kinds((await cluster.up()).plan) == {"h": "sync"}
    world.write({".env": "other", "pyproject.toml": settings + "[tool.ruff]\n"})
    plan = (await cluster.up()).plan
    assert (kinds(plan), ".env" in str(plan)) == ({"h": "sync"}, False)
    async with cluster.watch(interval=0.01):
        for version in "34":
            await asyncio.sleep(0.3)
            before = model_of(fake, "h").record.mounts
            world.write({"parts/one/src/one/__init__.py": f"VERSION = {version}"}, lock=False)
            await eventually(lambda before=before: model_of(fake, "h").record.mounts != before, 10)
    scripts = '[project.scripts]\none = "one:main"\n'
    world.write({"parts/one/pyproject.toml": project("one", more=scripts + UV_BUILD)})
    assert kinds(await cluster.plan()) == {"h": "restart"}
