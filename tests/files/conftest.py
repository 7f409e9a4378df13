import pytest

from tests.files.helpers import Node, write


@pytest.fixture
def node(tmp_path):
    return Node(write(tmp_path / "my home", {}), tmp_path / "the 'state'")


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", {"a": "one", "sub/b": "two", "sub/deep/c": "three"})
