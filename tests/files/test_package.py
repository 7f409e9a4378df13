import io
import os
import re
import shutil
import zipfile

import pytest

from raycluster_sdk.errors import JobError
from raycluster_sdk.files.package import MIB, build_package
from tests.files.helpers import write


async def unzip(folder, excludes=()):
    package = await build_package(folder, excludes)
    with zipfile.ZipFile(io.BytesIO(await package.zip())) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


async def test_files_lie_at_the_root_with_their_modes(source):
    write(source, {"empty/": "", "é 日本": "text", "nothing": ""})
    (source / "a").chmod(0o750)
    os.utime(source / "a", (0, 0))
    assert await unzip(source) == {
        "a": "one",
        "empty/": "",
        "nothing": "",
        "sub/b": "two",
        "sub/deep/c": "three",
        "é 日本": "text",
    }
    with zipfile.ZipFile(io.BytesIO(await (await build_package(source)).zip())) as archive:
        assert archive.getinfo("a").external_attr >> 16 & 0o777 == 0o750


async def test_the_name_follows_the_content(source, tmp_path):
    name = (await build_package(source)).name
    assert re.fullmatch(r"_ray_pkg_[0-9a-f]{40}\.zip", name)
    copy = shutil.copytree(source, tmp_path / "copy")
    os.utime(copy / "a", (1, 1))
    write(copy, {".git/HEAD": "x"})
    assert (await build_package(copy)).name == name
    write(copy, {"a": "ONE"})
    (source / "a").chmod(0o700)
    assert len({name, (await build_package(copy)).name, (await build_package(source)).name}) == 3


async def test_ignore_files_apply_from_their_own_folder(tmp_path):
    rules = {".gitignore": "*.log\r\n!keep.log\nbuild/\n", "sub/.rayignore": "/top\n"}
    kept = dict.fromkeys(["keep.log", "top", "sub/deep/top", "sub/build", "data/keep"], "")
    left = ["a.log", "sub/b.log", "build/x", "sub/top", "data/x", "sub/.git/x", ".venv/x"]
    write(tmp_path, rules | kept | dict.fromkeys(left, "") | {"venv/x": ""})
    found = await unzip(tmp_path, ["data/", "!data/keep", "!venv"])
    assert set(found) == {*rules, *kept, "venv/x"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", [".gitignore", ".rayignore"])
async def test_an_ignore_file_as_editors_save_it(tmp_path, name, encoding):
    write(tmp_path, dict.fromkeys([".env", "clé", "kept"], ""))
    (tmp_path / name).write_text(f".env\r\nclé\r\n{name}\r\n", encoding)
    assert set(await unzip(tmp_path)) == {"kept"}


async def test_links_are_followed_but_not_in_circles(tmp_path, source):
    links = {"file": f"-> {source}/a", "folder": f"-> {source}/sub/deep", "dangling": "-> no"}
    top = write(tmp_path / "top", links | {"sub/up": "-> ..", "self": "-> self"})
    os.mkfifo(top / "pipe")
    assert await unzip(top) == {"file": "one", "folder/c": "three"}


async def test_too_much_names_the_largest_files_without_reading_them(source):
    for name, size in {"huge.bin": 2**40, "sub/large.bin": 7 * MIB}.items():
        with open(source / name, "wb") as file:
            file.truncate(size)
    with pytest.raises(JobError, match=r"(?s)limit of 100 MiB.*huge.bin.*7.0 MiB  sub/large.bin"):
        await build_package(source)
    (source / "huge.bin").unlink()


async def test_a_file_that_changed_is_not_packed_under_the_old_name(source):
    package = await build_package(source)
    write(source, {"a": "ONE"})
    with pytest.raises(JobError, match="a changed while"):
        await package.zip()


async def test_folders_that_cannot_be_packed(source):
    with pytest.raises(JobError, match="absent: No such file"):
        await build_package(source / "absent")
    with pytest.raises(JobError, match="not a folder"):
        await build_package(source / "a")
    with pytest.raises(JobError, match="Correct or remove the pattern"):
        await build_package(source, ["a\\"])
    write(source, {os.fsdecode(b"caf\xe9"): ""})
    with pytest.raises(JobError, match=r"caf\\xe9 is not UTF-8"):
        await build_package(source)
