"""Third parties' providers and runners, as the examples in the docs write them."""

import ast
import importlib
import runpy
import sys
from pathlib import Path

import pytest

from raycluster_sdk import (
    Cluster,
    ClusterConfig,
    ConfigError,
    FakeProvider,
    LocalProvider,
    RayClusterError,
    Step,
)
from raycluster_sdk.fake.steps import FakeSteps
from raycluster_sdk.node.real_steps import RealSteps
from raycluster_sdk.node.steps import STEP_TYPES

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
HOSTS = {"head_ip": "a", "worker_ips": ["b"]}
AUTO = {"port": "auto", "dashboard_port": "auto"}
PLUGIN = """
from custom_provider import BookingProvider
from raycluster_sdk import FakeProvider

def make():
    return BookingProvider(FakeProvider())
"""


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A distribution that offers the types `booked` and `broken`."""
    info = tmp_path / "booking-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: booking\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[raycluster_sdk.providers]\nbooked = booking:make\nbroken = booking:missing\n"
    )
    (tmp_path / "booking.py").write_text(PLUGIN)
    (tmp_path / "custom_provider.py").write_text((EXAMPLES / "custom_provider.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    yield
    for name in ("booking", "custom_provider"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["custom_provider", "custom_runner"])
@pytest.mark.ray
@pytest.mark.slow
async def test_examples_pass_the_kit_with_public_imports_alone(name, capsys):
    await example(name)["main"]()
    assert "passed  " in capsys.readouterr().out
    nodes = ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {module.partition(".")[2] for module in modules if module.startswith("raycluster_sdk")}
    assert ours == {"", "extending", "testing"}


async def test_a_provider_by_instance():
    provider = example("custom_provider")["BookingProvider"](FakeProvider())
    first, second = (
        ClusterConfig.from_dict(
            {"cluster_name": name, "provider": {"type": "fake", **HOSTS}, "ray": AUTO}
        )
        for name in ("first", "second")
    )
    async with Cluster(first, provider=provider) as one, Cluster(second, provider=provider) as two:
        await one.up()
        with pytest.raises(RayClusterError, match="a is booked by first"):
            await two.up()
        await one.down()
        await two.up()
    assert provider.bookings == {"a": "second", "b": "second"}


async def test_a_provider_by_entry_point(installed):
    keys = {"type": "booked", "options": {"queue": "night"}, **HOSTS}
    async with Cluster(ClusterConfig.from_dict({"provider": keys})) as cluster:
        await cluster.up()
        assert cluster.provider.bookings == {"a": "default", "b": "default"}
        assert cluster.config.provider.options == {"queue": "night"}
        await cluster.down()
        assert cluster.provider.bookings == {}


def test_entry_points_that_are_broken_or_misspelt(installed):
    with pytest.raises(ConfigError, match="cannot load booking:missing"):
        Cluster(ClusterConfig.from_dict({"provider": {"type": "broken"}}))
    with pytest.raises(ConfigError, match="did you mean 'booked'"):
        ClusterConfig.from_dict({"provider": {"type": "bookd"}})


async def test_a_runner_by_factory():
    runner = example("custom_runner")["PrefixRunner"]
    provider = LocalProvider(
        runner_factory=lambda login: runner(login.name, ["env", f"VIA={login.name}"])
    )
    config = ClusterConfig.from_dict({"provider": {"type": "local", "head_ip": "127.0.0.9"}})
    async with Cluster(config, provider=provider) as cluster:
        assert (await cluster.run("echo $VIA")).stdout == "127.0.0.9\n"


def test_a_provider_of_the_former_protocol_is_told_where_to_go():
    class Former:
        async def perform(self, node, step, context): ...

    config = ClusterConfig.from_dict({"provider": {"type": "fake", **HOSTS}})
    with pytest.raises(ConfigError, match=r"Former has `perform`.*changelog"):
        Cluster(config, provider=Former())
    with pytest.raises(ConfigError, match="object is no Provider, as it lacks machines"):
        Cluster(config, provider=object())


def test_both_drivers_have_a_method_for_each_step():
    assert set(STEP_TYPES) == set(Step) - {Step.ACQUIRE, Step.RELEASE}
    for steps in (RealSteps, FakeSteps):
        assert {name for name in vars(steps) if name[0] != "_"} == set(STEP_TYPES)
