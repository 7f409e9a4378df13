"""Mounts whose files are in the config."""

import pytest

from raycluster_sdk import ClusterConfig, InlineFile
from raycluster_sdk.files.inline import inline_tree
from raycluster_sdk.files.scan import Scanner
from raycluster_sdk.model.secrets import Redactor
from tests.config.samples import load, refusal
from tests.files.helpers import Node, write
from tests.support.clusters import changed, counted, kinds

FILES = {
    "a.b": InlineFile(""),
    "a/deep/run.sh": InlineFile("echo é\n", mode="755"),
    "key": InlineFile("AP8=", base64=True, mode="400"),
}


async def test_a_node_gets_the_files_that_a_scan_would_describe(tmp_path):
    node = Node(write(tmp_path / "home", {}), tmp_path / "state")
    trees = {"app": inline_tree("app", FILES), "one": inline_tree("one", {".": InlineFile("1")})}
    await node.send({**trees, "empty": inline_tree("empty", {})})
    assert (node.home / "app/key").read_bytes() == b"\0\xff"
    assert list((node.home / "empty").iterdir()) == []
    for target, tree in trees.items():
        assert await Scanner().scan(node.home / target) == tree
    await node.send({"app": inline_tree("app", {"key": InlineFile("new")})})
    assert {path.name: path.read_text() for path in (node.home / "app").iterdir()} == {"key": "new"}


async def test_an_edit_is_synced_and_a_secret_is_not_shown(running):
    def mounted(text):
        return {"/in": {"files": {"key": {"text": text, "secret": True}, "plain": "text"}}}

    config = counted(0, file_mounts=mounted("first"))
    assert ClusterConfig.from_dict(config.to_dict()) == config
    cluster = await running(config)
    assert not await cluster.plan()
    config = changed(config, file_mounts=mounted("hunter2"))
    assert kinds(await cluster.plan(config)) == {"head": "sync"}
    config = changed(config, setup_commands=["echo hunter2"])
    assert "hunter2" not in repr(config) + (await cluster.plan(config)).to_json()


def test_a_secret_in_base64_is_hidden_as_the_node_has_it():
    file = InlineFile("aHVudGVyMg==", base64=True, secret=True)
    redact = Redactor.of(load(file_mounts={"/in": {"files": {".": file}}}))
    assert redact("hunter2 aHVudGVyMg==") == "<hidden> <hidden>"


def test_base64_may_hold_any_kind_of_space():
    tree = inline_tree("one", {".": InlineFile("aHVu\u00a0dGVy\nMg==", base64=True)})
    assert tree.held == {b"": b"hunter2"}


@pytest.mark.parametrize(
    ("mount", "words"),
    [
        ({}, "required"),
        ({"source": "a", "files": {}}, "keep one"),
        ({"files": {"../a": ""}}, "inside the folder"),
        ({"files": {".": "", "a": ""}}, "inside the folder"),
        ({"files": {"a": "", "a/b": ""}}, "inside another"),
        ({"files": {"a": {"text": "é", "base64": True}}}, "not Base64"),
        ({"files": {"a": {"text": "", "mode": "rw"}}}, "octal"),
    ],
)
def test_bad_files_are_refused(mount, words):
    (problem,) = refusal(load, file_mounts={"/in": mount}).problems
    assert words in problem.message
