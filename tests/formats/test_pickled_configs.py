"""A config that an earlier release pickled loads, though its classes have gained fields."""

import pickle
from pathlib import Path

import attrs
import pytest

from raycluster_sdk import ClusterConfig
from raycluster_sdk.config import model

PICKLES = sorted(Path(__file__).parent.glob("version_*/config.pickle"))
SECTIONS = [each for each in vars(model).values() if isinstance(each, type) and attrs.has(each)]
REQUIRED = {
    "from_env": "A",
    "text": "a",
    "host": "a",
    "source": "a",
    "config": "serve.yaml",
    "provider": model.ProviderConfig(type="fake"),
}


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.parent.name)
def test_a_stored_pickle_is_the_config_that_is_built_now(path):
    stored = pickle.loads(path.read_bytes())
    built = ClusterConfig.from_yaml(path.with_name("cluster.yaml"))
    assert {stored, attrs.evolve(stored), pickle.loads(pickle.dumps(stored)), built} == {built}
    assert (repr(stored), stored.to_dict()) == (repr(built), built.to_dict())


def test_a_pickle_ends_work_at_the_drain_timeout_only_if_that_was_a_choice():
    old = Path(__file__).with_name("config_with_old_drain_default.pickle").read_bytes()
    assert pickle.loads(old).update == model.UpdateConfig(batch_size=2, on_drain_timeout="halt")
    chosen = model.UpdateConfig(on_drain_timeout="stop")
    assert pickle.loads(pickle.dumps(chosen)) == chosen


@pytest.mark.parametrize(("stored", "read"), [("accept-new", None), ("strict", "strict")])
def test_a_pickle_overrides_the_ssh_config_only_if_that_was_a_choice(stored, read):
    old = model.AuthConfig.__new__(model.AuthConfig)
    old.__setstate__({"host_key_policy": stored})
    assert old.host_key_policy == read
    chosen = model.AuthConfig(host_key_policy=stored)
    assert pickle.loads(pickle.dumps(chosen)) == chosen


@pytest.mark.parametrize("kind", SECTIONS)
def test_any_key_that_a_pickle_lacks_gets_its_default(kind):
    required = [f.name for f in attrs.fields(kind) if f.default is attrs.NOTHING]
    state = {name: REQUIRED[name] for name in (["source"] if kind is model.FileMount else required)}
    stored = kind.__new__(kind)
    stored.__setstate__(state)
    assert {stored, kind(**state)} == {stored}
