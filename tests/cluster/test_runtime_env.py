"""What the caller makes of a runtime environment before Ray sees it."""

import io
import json
import sys
import zipfile

import pytest

from raycluster_sdk import JobError
from raycluster_sdk.cluster.runtime_env import resolve_runtime_env


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    for name, text in {
        "requirements.txt": "\ufeffa==1 \\\r\n  --hash=x\r\nb\r\n",
        "env.yml": "dependencies: [pip]",
        "list.yml": "- a",
        "lib/a.py": "",
        "lib/big.bin": "",
        "one.py": "",
        "odd.whl": "",
        "built-1.0-py3-none-any.whl": "first",
        "code.tgz": "packed",
    }.items():
        (tmp_path / name).write_text(text)


async def resolve(**given):
    env, uploads = await resolve_runtime_env(given, None, ((), ()))
    return env, {each.name: await each.content() for each in uploads}


REQUIREMENTS = ["a==1    --hash=x", "b"]


@pytest.mark.parametrize(
    ("given", "posted"),
    [
        ({"pip": "requirements.txt"}, {"pip": REQUIREMENTS}),
        ({"uv": "requirements.txt"}, {"uv": REQUIREMENTS}),
        (
            {"pip": {"packages": "requirements.txt", "pip_check": True}},
            {"pip": {"packages": REQUIREMENTS, "pip_check": True}},
        ),
        ({"conda": "env.yml"}, {"conda": {"dependencies": ["pip"]}}),
        ({"conda": "base"}, None),
        ({"pip": ["a"], "py_modules": ["s3://b/c.zip"], "working_dir": "s3://b/d.zip"}, None),
    ],
)
async def test_files_are_read_here_and_the_rest_is_left_alone(given, posted):
    assert await resolve(**given) == (posted or given, {})


async def test_modules_are_packed_under_their_own_names(tmp_path):
    modules = ["lib/", tmp_path / "one.py", json]
    env, packages = await resolve(py_modules=modules, excludes=["*.bin"], working_dir="lib")
    listed = [
        zipfile.ZipFile(io.BytesIO(packages[uri.removeprefix("gcs://")])).namelist()
        for uri in (env["working_dir"], *env["py_modules"])
    ]
    assert listed[:3] == [["a.py"], ["lib/a.py"], ["one.py"]]
    assert "json/decoder.py" in listed[3]
    assert modules[0] == "lib/"


async def test_an_archive_goes_as_it_is():
    env, packages = await resolve(working_dir="code.tgz")
    assert env["working_dir"].endswith(".tar.gz")
    assert list(packages.values()) == [b"packed"]


async def test_a_rebuilt_wheel_is_a_new_package(tmp_path):
    wheel = tmp_path / "built-1.0-py3-none-any.whl"
    before = await resolve(py_modules=[wheel])
    assert await resolve(py_modules=[wheel]) == before
    wheel.write_text("second")
    assert (await resolve(py_modules=[wheel]))[0] != before[0]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"pip": "torch"}, "pip: there is no file .*torch on this machine; packages go in a list"),
        ({"pip": ["a"], "conda": "base"}, "not pip and conda"),
        ({"conda": "list.yml"}, "does not describe an environment"),
        ({"py_modules": "lib"}, "takes a list"),
        ({"py_modules": [3]}, "paths and URIs"),
        ({"py_modules": [sys]}, "sys is not in one file or one folder"),
        ({"py_modules": ["env.yml"]}, "not a folder, a .py file or a .whl file"),
        ({"py_modules": ["odd.whl"]}, "not the name of a wheel"),
        ({"working_dir": "gone.zip"}, "working_dir: there is no file"),
    ],
)
async def test_what_cannot_be_used_is_named(given, cause):
    with pytest.raises(JobError, match=cause):
        await resolve(**given)
