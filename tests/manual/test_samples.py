"""Every code sample and link in the README and docs/.

A page's samples run in order, with the fake in the place of whichever provider they name. One that
imports the library starts afresh, and any other goes on from the one before. A block with a
`title` is a file, which is saved under that name for the samples after it.
"""

import ast
import asyncio
import inspect
import logging
import re
import sys
import types
from pathlib import Path

import pytest

from raycluster_sdk import ClusterConfig, FakeProvider
from tests.package.test_docstrings import MODULES

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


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
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    return vars(module)


def run_samples(page, monkeypatch):
    """Yields each sample's text and names once it has run."""
    with asyncio.Runner() as runner:
        names = None
        for language, title, text in blocks(page):
            if title:
                Path(title).parent.mkdir(exist_ok=True)
                Path(title).write_text(text)
            elif language == "python":
                if "raycluster_sdk" in text:
                    names = start_afresh(monkeypatch)
                assert names is not None, "a page's first sample must import the library"
                code = compile(text, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                outcome = eval(code, names)
                if inspect.iscoroutine(outcome):
                    runner.run(outcome)
                yield text, names


@pytest.mark.parametrize("page", with_samples("python"))
def test_python(page, tmp_path, monkeypatch, caplog):
    # So that a level which a sample sets is put back.
    caplog.set_level(logging.NOTSET, "raycluster_sdk")
    monkeypatch.chdir(tmp_path)
    assert list(run_samples(page, monkeypatch))


def test_the_tutorials_plans_are_those_that_it_describes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = [
        {action.node: action.kind for action in names["plan"].actions}
        for text, names in run_samples(ROOT / "docs/tutorial.md", monkeypatch)
        if "print(plan)" in text
    ]
    assert plans == [dict.fromkeys(("node1", "node2"), kind) for kind in ("create", "restart")]


@pytest.mark.parametrize("page", with_samples("yaml"))
def test_yaml(page, tmp_path):
    for text in (text for language, _, text in blocks(page) if language == "yaml"):
        (tmp_path / "cluster.yaml").write_text(text)
        config = ClusterConfig.from_yaml(tmp_path / "cluster.yaml")
        assert ClusterConfig.from_dict(config.to_dict()) == config


def test_the_readmes_example_is_the_quickstart():
    """tests/providers/test_this_machine.py runs that file on real Ray."""
    samples = [text for language, _, text in blocks(README) if language == "python"]
    assert samples == [(ROOT / "docs/examples/quickstart.py").read_text()]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"docs/{page.name}" not in README.read_text()] == []


def test_the_api_reference_has_every_public_module():
    modules = (*MODULES, ".kuberay", ".blocking.kuberay")
    reference = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert [each for each in modules if f"::: raycluster_sdk{each}\n" not in reference] == []


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    examples = [path for path in (ROOT / "docs/examples").iterdir() if path.is_file()]
    assert [path.name for path in examples if path.stem not in tests] == []
