"""Every code sample and link in the README and docs/.

A page's samples run in order, with the fake in the place of whichever provider they name. One that
imports `Cluster` or `ClusterConfig` starts afresh, and any other goes on from the one before. A
block with a `title` is a file, which is saved under that name for the samples after it.
"""

import ast
import asyncio
import inspect
import itertools
import logging
import re
import runpy
import sys
import types
from pathlib import Path

import pytest

from raycluster_sdk import Cluster, ClusterConfig, FakeProvider
from tests.package.test_docstrings import MODULES

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
INDEX = ROOT / "docs/index.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language, the title and the text of each."""
    return re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page.read_text())


def with_samples(language):
    return [
        pytest.param(page, id=page.stem)
        for page in PAGES
        if any(block[0] == language for block in blocks(page))
    ]


def start_afresh(monkeypatch):
    fake = FakeProvider()
    fake.on_job("python *")
    fake.on_command("python *")
    monkeypatch.setattr("raycluster_sdk.cluster.cluster.provider_for", lambda config: fake)
    for module in ("search", "attaching"):
        monkeypatch.setattr(f"raycluster_sdk.cluster.{module}.built_in", lambda kind: lambda: fake)
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    return vars(module)


def run_samples(page, monkeypatch):
    with asyncio.Runner() as runner:
        names = None
        for language, title, text in blocks(page):
            if title:
                Path(title).parent.mkdir(exist_ok=True)
                Path(title).write_text(text)
            elif language == "python":
                if names is None or re.search(r"from raycluster_sdk.* import .*Cluster", text):
                    names = start_afresh(monkeypatch)
                code = compile(text, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                outcome = eval(code, names)
                if inspect.iscoroutine(outcome):
                    runner.run(outcome)


@pytest.mark.parametrize("page", with_samples("python"))
def test_python(page, tmp_path, monkeypatch, caplog, capsys):
    # So that a level which a sample sets is put back.
    caplog.set_level(logging.NOTSET, "raycluster_sdk")
    monkeypatch.chdir(tmp_path)
    run_samples(page, monkeypatch)
    printed = capsys.readouterr().out
    for (_, _, sample), (language, _, shown) in itertools.pairwise(blocks(page)):
        if language == "text" and "print(plan)" in sample:
            assert re.search(".*".join(map(re.escape, re.split(r"(?:, )?\.{3}", shown))), printed)


async def test_a_source_runs_under_the_fakes_nodes(tmp_path):
    (sample,) = (x for *_, x in blocks(ROOT / "docs/extending.md") if "class Rehearsal" in x)
    names = runpy.run_path(str(ROOT / "docs/examples/custom_source.py"))
    exec(sample, names)
    provider = names["Rehearsal"](names["Bookings"](tmp_path, ["a", "b", "c"]))
    config = ClusterConfig.from_dict({"provider": {"type": "custom"}, "min_workers": 1})

    def booked():
        return {path.name for path in tmp_path.iterdir() if path.is_symlink()}

    async with Cluster(config, provider=provider) as cluster:
        await cluster.up()
        assert (await cluster.status()).ready and booked() == {"a", "b"}
        await cluster.down()
    assert not booked()


@pytest.mark.parametrize("page", with_samples("yaml"))
def test_yaml(page, tmp_path):
    for text in (text for language, _, text in blocks(page) if language == "yaml"):
        (tmp_path / "cluster.yaml").write_text(text)
        config = ClusterConfig.from_yaml(tmp_path / "cluster.yaml")
        assert ClusterConfig.from_dict(config.to_dict()) == config


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_index_leads_to_every_page():
    linked = {"README.md", "index.md", *re.findall(r"\]\((.*?)\)", INDEX.read_text())}
    assert [page.name for page in PAGES if page.name not in linked] == []


def test_the_api_reference_has_every_public_module():
    modules = (*MODULES, ".kuberay", ".blocking.kuberay")
    reference = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert [each for each in modules if f"::: raycluster_sdk{each}\n" not in reference] == []


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    examples = [path for path in (ROOT / "docs/examples").iterdir() if path.is_file()]
    assert [path.name for path in examples if path.stem not in tests] == []
