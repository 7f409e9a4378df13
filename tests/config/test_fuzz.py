"""Whatever goes in, out comes either a ConfigError or a config that survives a round trip."""

import copy
import os
import random

import pytest
import yaml

from raycluster_sdk.config import document, model
from raycluster_sdk.config.hosts import logins, worker_bounds
from raycluster_sdk.config.launcher import IGNORED
from raycluster_sdk.config.structure import keys_of
from raycluster_sdk.errors import ConfigError
from tests.config.samples import FULL, load, load_text

pytestmark = pytest.mark.filterwarnings("ignore::raycluster_sdk.errors.ConfigWarning")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
PIECES = [
    *"\t\n\r :-,[]{}&*!|>'\"%@`#?~\\\0\x85\u2028\ufeff\xa0é😀",
    *("<<: ", "&a ", "*a", "---\n", "!!int ", "!!float ", "!!bool ", "!!binary ", "? ", ": "),
    *("null", "0x", "0b_", "1e999", "1e+20", "3.10", "22:22", "9" * 5000, '"\\UFFFFFFFF"', "no"),
]
VALUES = [
    *(None, True, False, 0, -1, 2, 1.5, 1e-7, 10**30, float("inf"), b"x", {1}, object(), len),
    *("", "a", "auto", "fake", "docker", "gpu", "a:0", "\ud800", "--init", "'"),
    *([], [None], ["a"], [[]], {}, {1: 2}, {None: None}, {"a": None}, {"host": "z"}, {"a": "b"}),
]
KEYS = [
    *(key for kind in model._Section.__subclasses__() for key in keys_of(kind)),
    *(path[-1] for path in IGNORED),
    *("available_node_types", "config_version", "coordinator_address", 1, None),
]


def survives(folder, build, *args, **keys):
    try:
        config = build(*args, **keys)
    except ConfigError as error:
        assert error.problems
        return False
    assert len({login.name for login in logins(config)}) == len(logins(config))
    assert all(most is None or least <= most for least, most in worker_bounds(config).values())
    if not (callable(config.auth.ssh_password) or callable(config.auth.ssh_passphrase)):
        assert {load_text(folder, config.to_yaml())} == {config}
    return True


@pytest.mark.parametrize("loader", [document._LOADER, yaml.SafeLoader], ids=["installed", "pure"])
def test_damaged_files(tmp_path, monkeypatch, loader):
    monkeypatch.setattr(document, "_LOADER", loader)
    rng = random.Random(1)
    outcomes = set()
    for _ in range(ROUNDS):
        data = FULL.encode()
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([rng.randrange(len(data)), data.find(b": ", rng.randrange(900)) + 2])
            piece = rng.choice(PIECES).encode() if rng.random() < 0.95 else rng.randbytes(2)
            data = data[:at] + piece + data[at + rng.choice([0, 0, 1, 5]) :]
        outcomes.add(survives(tmp_path, load_text, tmp_path, data))
    assert outcomes == {True, False}


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def test_damaged_dicts(tmp_path):
    rng = random.Random(2)
    whole = load_text(tmp_path, FULL).to_dict()
    outcomes = set()
    for _ in range(ROUNDS * 2):
        data = copy.deepcopy(whole)
        for _ in range(rng.randint(1, 3)):
            place = rng.choice([each for each in containers(data) if each])
            keys = range(len(place)) if isinstance(place, list) else [*place, rng.choice(KEYS)]
            place[rng.choice(keys)] = copy.deepcopy(rng.choice(VALUES))
        outcomes.add(survives(tmp_path, model.ClusterConfig.from_dict, data))
        if set(data) <= set(keys_of(model.ClusterConfig)):
            survives(tmp_path, model.ClusterConfig, **data)
    assert outcomes == {True, False}


def test_any_text_is_written_without_loss(tmp_path):
    rng = random.Random(3)
    pieces = [piece for piece in PIECES if piece != "\0" and len(piece) < 20]
    for _ in range(ROUNDS):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        keys = {"env": {"A": text}, "file_mounts": {text: text}, "setup_commands": [text]}
        assert survives(tmp_path, load, **keys, ray={"head_start_params": {"a": {text: text}}})
