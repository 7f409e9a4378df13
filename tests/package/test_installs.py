"""The package as its users get it: built, installed without Ray, and driving a real cluster."""

import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.package.installs import Builds, call

pytestmark = pytest.mark.ray

HERE = Path(__file__).parent
LOADED_ON_USE = {"aiodocker", "aiohttp", "asyncssh", "cattrs", "ray", "rich", "yaml"}
LOADED_ON_USE |= {"raycluster_sdk.model.state", "raycluster_sdk.updater.session"}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A user's folder, far from the checkout."""
    folder = tmp_path_factory.mktemp("desk")
    for name in ("drive.py", "usage.py"):
        shutil.copy(HERE / name, folder)
    (folder / "job").mkdir()
    return folder


@pytest.fixture(scope="module")
def head(builds, desk, _rack):
    """The host of a cluster that one of the installs has started."""
    with _rack.lent():
        (desk / "cluster.yaml").write_text(_rack.config(workers=()).to_yaml())
        assert drive(builds.install("wheel", "3.13"), desk, "up") == ["create"]
        yield _rack[0]


def quietly(python, desk, *arguments):
    env = {"HOME": os.environ["HOME"], "PATH": os.defpath}
    done = call(python, "-I", "-W", "error", *arguments, cwd=desk, env=env)
    assert done.stderr == ""
    return done.stdout


def drive(python, desk, verb):
    return json.loads(quietly(python, desk, "drive.py", verb, "cluster.yaml"))


def test_the_archives_hold_the_whole_package_and_no_stray_files(builds):
    def files(pattern):
        found = filter(Path.is_file, builds.copy.glob(pattern))
        return {str(path.relative_to(builds.copy)) for path in found}

    package = (
        files("raycluster_sdk/**/*.py")
        | files("raycluster_sdk/**/*.sh")
        | {"raycluster_sdk/py.typed"}
    )
    with zipfile.ZipFile(builds.wheel) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package
    with tarfile.open(builds.sdist) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    about = {".gitignore", "CHANGELOG.md", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == package | about | files("docs/**/*") | files("LICENSE*")


def test_importing_loads_no_large_dependency_even_where_all_are_installed(builds, desk):
    script = "import sys, raycluster_sdk; print(*sys.modules)"
    for python in (builds.install("wheel", "3.13"), sys.executable):
        assert LOADED_ON_USE & set(quietly(python, desk, "-c", script).split()) == set()


def test_typical_usage_runs_and_passes_strict_mypy(builds, desk):
    python = builds.install("wheel", "3.13")
    assert quietly(python, desk, "usage.py") == ""
    options = ("--strict", "--python-executable", python, "--cache-dir", os.devnull)
    assert quietly(sys.executable, desk, "-m", "mypy", *options, "usage.py").startswith("Success")


@pytest.mark.parametrize(
    ("kind", "version"), [("wheel", "3.13"), ("sdist", "3.11"), ("git", "3.11")]
)
def test_each_install_drives_a_real_cluster(builds, desk, head, kind, version):
    python, greeting = builds.install(kind, version), f"hello from {kind} on {version}\n"
    (desk / "job/greeting").write_text(greeting)
    seen = drive(python, desk, "use")
    assert Path(seen.pop("package")).is_relative_to(python.parents[1])
    assert greeting in seen.pop("logs")
    assert seen == {
        "python": version,
        "has_ray": False,
        "actions": [],
        "hostname": f"{head.name}\n",
        "job": "SUCCEEDED",
    }


def test_at_the_end_another_install_takes_the_cluster_down(builds, desk, head):
    assert drive(builds.install("git", "3.11"), desk, "down") == ["remove"]
    assert [command for command in head.processes().values() if "ray" in command] == []
