"""Every code sample and link in the README and docs/."""

import ast
import asyncio
import inspect
import logging
import re
import sys
import types
from pathlib import Path

import pytest

from raycluster_sdk import ClusterConfig

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


@pytest.mark.parametrize("text", samples("python"))
def test_python(text, tmp_path, monkeypatch, caplog):
    # So that a level which a sample sets is put back.
    caplog.set_level(logging.NOTSET, "raycluster_sdk")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    code = compile(text, "sample", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    outcome = eval(code, vars(module))
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)
    assert "raycluster_sdk" in text


@pytest.mark.parametrize("text", samples("yaml"))
def test_yaml(text, tmp_path):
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


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    examples = [path for path in (ROOT / "docs/examples").iterdir() if path.is_file()]
    assert [path.name for path in examples if path.stem not in tests] == []
