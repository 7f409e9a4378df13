"""A cluster keeps the pins that 3b09dab gave it. The samples are the records of its head."""

import subprocess
from pathlib import Path

import attrs
import pytest
from uv import find_uv_bin

from raycluster_sdk.model.record import decode
from tests.support.clusters import hosts, kinds, reasons
from tests.support.drivers import altering, model_of
from tests.support.wheels import Wheels


@pytest.fixture
def upgraded(running, fake):
    async def upgraded(sample, **section):
        cluster = await running(hosts("", python_env={"python": "3.11", **section}))
        stored = decode((Path(__file__).parent / f"pins_1/{sample}.json").read_bytes(), "h")
        model = model_of(fake, "h")
        roster = attrs.evolve(model.record.roster, pins=stored.roster.pins)
        model.record = attrs.evolve(model.record, fields=stored.fields, roster=roster)
        altering(fake, lambda _, state: attrs.evolve(state, architecture="aarch64"))
        return cluster.config

    return upgraded


async def test_pins_of_packages(upgraded, connect, fake):
    config = await upgraded("packages", packages=["demo"])
    fake.publish_package("demo", "2.0")
    assert not (await connect(config).up()).plan
    grown = hosts("a", python_env={"python": "3.11", "packages": ["demo"]})
    plan = (await connect(grown).up()).plan
    assert (kinds(plan), "demo==1.0" in str(plan)) == ({"a": "create"}, True)
    assert not await connect(grown).plan()


async def test_pins_of_a_project_lack_its_default_groups_until_it_changes(
    upgraded, connect, tmp_path
):
    wheels = Wheels(tmp_path / "wheels")
    for name in ("demo", "tool", "more"):
        wheels.add(name, "1.0")
    wheels.add_hollow_ray()

    def lock(*dev):
        (tmp_path / "pyproject.toml").write_text(
            '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
            f'dependencies = ["ray", "demo"]\n[dependency-groups]\ndev = {list(dev)}\n'
            '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
        )
        subprocess.run([find_uv_bin(), "lock", "-q", "--offline"], cwd=tmp_path, check=True)

    lock("tool")
    config = await upgraded("project", project=tmp_path)
    assert not (await connect(config).up()).plan
    grown = hosts("a", python_env={"python": "3.11", "project": tmp_path})
    plan = (await connect(grown).up()).plan
    assert (kinds(plan), "tool" in str(plan)) == ({"a": "create"}, False)
    lock("tool", "more")
    assert reasons(await connect(grown).plan(), "h") == [
        "python_env: (none) -> more==1.0",
        "python_env: (none) -> tool==1.0",
    ]
