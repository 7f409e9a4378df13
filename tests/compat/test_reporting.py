"""The functions of `ray.autoscaler.sdk` that do not act on a cluster."""

import ast
import enum
import importlib.util
import logging
import re
from pathlib import Path

import pytest

from raycluster_sdk import ClusterConfig, ConfigError, compat
from raycluster_sdk.compat import reporting


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    logger = logging.getLogger("raycluster_sdk")
    monkeypatch.setattr(reporting, "_callbacks", [])
    monkeypatch.setattr(reporting, "_console", reporting._Console(logging.INFO))
    monkeypatch.setattr(logger, "handlers", [*logger.handlers])
    yield
    logger.setLevel(logging.NOTSET)


def of_ray(path):
    """Read, since importing Ray takes seconds."""
    folder = Path(importlib.util.find_spec("ray").origin).parent / "autoscaler"
    return ast.parse((folder / path).read_text()).body


@pytest.mark.ray
def test_every_function_and_event_of_rays_is_here():
    (names,) = (x.value for x in of_ray("sdk/__init__.py") if isinstance(x, ast.Assign))
    assert sorted(ast.literal_eval(names)) == compat.__all__
    events = next(x for x in of_ray("_private/event_system.py") if isinstance(x, ast.ClassDef))
    assert tuple(x.targets[0].id for x in events.body[1:]) == reporting._EVENTS


def test_calls_log_once_they_are_asked_to(config, capsys):
    compat.create_or_update_cluster(config)
    assert capsys.readouterr().err == ""
    compat.configure_logging(log_style="record", color_mode="false")
    compat.configure_logging(verbosity=1)
    compat.teardown_cluster(config)
    lines = capsys.readouterr().err.splitlines()
    assert all(re.match(r"\d{4}-.*\t[A-Z]+ -- ", line) for line in lines)
    assert any("192.0.2.3" in line for line in lines)
    compat.configure_logging(log_style="pretty")
    compat.create_or_update_cluster(config)
    assert re.search(r"(?s)\A(?!.* -- ).*192\.0\.2\.3", capsys.readouterr().err)
    with pytest.raises(ConfigError, match="auto, record, pretty"):
        compat.configure_logging(log_style="json")


def test_callbacks_follow_the_heads_start_in_rays_order(config):
    events, seen = enum.Enum("CreateClusterEvent", reporting._EVENTS), []
    for event in events:
        compat.register_callback_handler(event, [seen.append])
    commands = {"initialization_commands": ["a"], "setup_commands": ["b"]}
    compat.create_or_update_cluster({**config, **commands})
    expected = [each for each in events if each is not events.ssh_keypair_downloaded]
    assert [each["event_name"] for each in seen] == expected
    assert seen[0]["cluster_config"]["cluster_name"] == "demo"
    with pytest.raises(ConfigError, match="up_started"):
        compat.register_callback_handler("up", print)


def test_a_filled_config_is_the_same_cluster(config):
    filled = compat.bootstrap_config(config)
    assert filled == compat.fillout_defaults(config)
    assert (filled["max_workers"], filled["setup_commands"]) == (2, [])
    assert ClusterConfig.from_dict(filled).provider == ClusterConfig.from_dict(config).provider


def test_there_is_no_folder_of_mounts_on_a_host():
    with pytest.raises(ConfigError, match="volumes"):
        compat.get_docker_host_mount_location("demo")
