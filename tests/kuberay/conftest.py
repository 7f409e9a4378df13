import pytest

from tests.kuberay.manifests import Loader


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path)
