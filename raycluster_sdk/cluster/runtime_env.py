"""The caller's part of a runtime environment: reading and packing the local files that it names.

Ray's own client does this before it posts a job, and Ray's server does none of it.
"""

from __future__ import annotations

import asyncio
import hashlib
import io
import os
import types
import zipfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml

from raycluster_sdk.config.textfile import NOT_UTF_8, UNDECODED, decode
from raycluster_sdk.errors import JobError
from raycluster_sdk.files.package import MIB, build_package

# The dashboard takes no larger request.
_LARGEST_FILE = 100 * MIB
# Ray unpacks by the package's suffix.
_ARCHIVES = {".zip": ".zip", ".tar.gz": ".tar.gz", ".tgz": ".tar.gz", ".tar.xz": ".tar.xz"}


@attrs.frozen
class Upload:
    """A package for Ray's store. Nodes cache by `name`, so it follows from the content."""

    name: str
    content: Callable[[], Awaitable[bytes]]


async def resolve_runtime_env(
    given: Mapping[str, Any] | None,
    working_dir: str | os.PathLike[str] | None,
    exclude_lists: Sequence[Sequence[str]],
) -> tuple[dict[str, Any], list[Upload]]:
    """The runtime environment to post, and the packages that it refers to."""
    if not isinstance(given or {}, Mapping):
        raise JobError(f"runtime_env must be a mapping, not a {type(given).__name__}")
    env = {key: part for key, part in (given or {}).items() if part is not None}
    if working_dir is not None:
        if "working_dir" in env:
            raise JobError("give working_dir as an argument or in runtime_env, not both")
        env["working_dir"] = working_dir
    _check(env)
    lists = (exclude_lists[0], env.pop("excludes", ()), *exclude_lists[1:])
    if any(isinstance(patterns, str) for patterns in lists):
        raise JobError("excludes takes a list of patterns")
    excludes = [pattern for patterns in lists for pattern in patterns]
    uploads: list[Upload] = []

    async def uri(key: str, source: Any, pack: _Packer) -> str:
        if not isinstance(source, str | os.PathLike):
            raise JobError(f"{key} takes paths and URIs, not a {type(source).__name__}")
        if "://" in (text := os.fspath(source)):
            return text
        uploads.append(await pack(Path(text).expanduser().absolute(), excludes))
        return f"gcs://{uploads[-1].name}"

    if "working_dir" in env:
        env["working_dir"] = await uri("working_dir", env["working_dir"], _pack_working_dir)
    if "py_modules" in env:
        sources = map(_module_path, env["py_modules"])
        env["py_modules"] = [await uri("py_modules", each, _pack_module) for each in sources]
    return env | await asyncio.to_thread(_read_dependencies, env), uploads


_Packer = Callable[[Path, Sequence[str]], Awaitable[Upload]]


def _check(env: Mapping[str, Any]) -> None:
    if not isinstance(env.get("py_modules", ()), list | tuple):
        raise JobError("py_modules takes a list of paths, URIs or imported modules")
    if len(installers := [key for key in ("pip", "uv", "conda") if env.get(key)]) > 1:
        raise JobError(
            f"runtime_env takes one of pip, uv and conda, not {' and '.join(installers)}"
        )


def _read_dependencies(env: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that name a requirements file or a conda file, with its content in its place."""
    read: dict[str, Any] = {}
    for key in ("pip", "uv"):
        value = env.get(key)
        if isinstance(value, str | os.PathLike):
            read[key] = _requirements(key, value)
        elif isinstance(value, Mapping) and isinstance(value.get("packages"), str | os.PathLike):
            read[key] = {**value, "packages": _requirements(key, value["packages"])}
    conda = env.get("conda")
    # Any other string names an environment that the nodes have.
    if isinstance(conda, str | os.PathLike) and Path(conda).suffix in (".yaml", ".yml"):
        try:
            read["conda"] = yaml.safe_load(decode(_read("conda", conda)))
        except yaml.YAMLError as error:
            raise JobError(f"conda: {conda} is not valid YAML: {error}") from None
        if not isinstance(read["conda"], dict):
            raise JobError(f"conda: {conda} does not describe an environment")
        if UNDECODED in str(read["conda"]):
            raise JobError(f"conda: {conda} {NOT_UTF_8}")
    return read


def _requirements(key: str, file: str | os.PathLike[str]) -> list[str]:
    text = decode(_read(key, file))
    for number, line in enumerate(text.splitlines(), 1):
        if UNDECODED in line.partition("#")[0]:
            raise JobError(f"{key}: line {number} of {file} {NOT_UTF_8}")
    # Ray drops repeated lines, which would break a requirement that is continued over several.
    return "\n".join(text.splitlines()).replace("\\\n", " ").strip().splitlines()


def _module_path(module: object) -> object:
    if not isinstance(module, types.ModuleType):
        return module
    places = list(vars(module).get("__path__") or [vars(module).get("__file__")])
    if len(places) != 1 or places[0] is None:
        raise JobError(f"py_modules: {module.__name__} is not in one file or one folder")
    return places[0]


async def _pack_working_dir(path: Path, excludes: Sequence[str]) -> Upload:
    suffix = next((ours for each, ours in _ARCHIVES.items() if path.name.endswith(each)), None)
    if suffix and not await asyncio.to_thread(path.is_dir):
        content, digest = await asyncio.to_thread(_hashed, "working_dir", path)
        return _ready(f"_ray_pkg_{digest}{suffix}", content)
    package = await build_package(path, excludes)
    return Upload(package.name, package.zip)


async def _pack_module(path: Path, excludes: Sequence[str]) -> Upload:
    if await asyncio.to_thread(path.is_dir):
        name = Path(os.path.normpath(path)).name
        try:
            package = await build_package(path, excludes, prefix=f"{name}/")
        except JobError as error:
            raise JobError(str(error).replace("working_dir", "py_modules", 1)) from None
        return Upload(package.name, package.zip)
    if path.suffix not in (".py", ".whl"):
        raise JobError(f"py_modules: {path} is not a folder, a .py file or a .whl file")
    content, digest = await asyncio.to_thread(_hashed, "py_modules", path)
    if path.suffix == ".whl":
        if len(parts := path.name.split("-")) not in (5, 6):
            raise JobError(f"py_modules: {path.name} is not the name of a wheel")
        # pip needs a wheel's own name. As its build tag, the digest tells a rebuilt one apart.
        return _ready("-".join((*parts[:2], f"0{digest}", *parts[-3:])), content)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(path.name), content)
    return _ready(f"_ray_pkg_{_digest(buffer.getvalue())}.zip", buffer.getvalue())


def _ready(name: str, content: bytes) -> Upload:
    async def give() -> bytes:
        return content

    return Upload(name, give)


def _hashed(key: str, path: Path) -> tuple[bytes, str]:
    content = _read(key, path)
    return content, _digest(content)


def _digest(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()


def _read(key: str, file: str | os.PathLike[str]) -> bytes:
    path = Path(file).expanduser().absolute()
    try:
        if not path.is_file():
            hint = "; packages go in a list" if key in ("pip", "uv") else ""
            raise JobError(f"{key}: there is no file {path} on this machine{hint}")
        if path.stat().st_size > _LARGEST_FILE:
            raise JobError(f"{key}: {path} is over Ray's limit of {_LARGEST_FILE // MIB} MiB")
        return path.read_bytes()
    except OSError as error:
        raise JobError(f"{key}: cannot read {path}: {error.strerror}") from None
