"""Finding clusters without their configs."""

from pathlib import Path

import pytest

from raycluster_sdk import ConfigError, FoundCluster, UnreachableError, blocking, find_clusters
from tests.support.clusters import hosts

RELEASED = Path(__file__).parents[1] / "formats/version_1"


async def test_each_cluster_is_listed_with_its_nodes(running, fake):
    await running(hosts("abcd"))
    await running(hosts("d", head="x", cluster_name="two words", ray={"port": "auto"}))
    await running(hosts("", head="y"))
    fake.crash("a", cluster="demo")
    assert await find_clusters(["a", "d", "y", "empty"], provider=fake) == [
        FoundCluster("demo", "h", tuple("habcd"), hosts=("a", "d"), running=("d",)),
        FoundCluster("demo", "y", ("y",), hosts=("y",), running=("y",)),
        FoundCluster("two words", "x", ("x", "d"), hosts=("d",), running=("d",)),
    ]
    assert {call.step for call in fake.calls} == {"observe"}


def test_a_host_that_does_not_answer_is_not_taken_for_empty(fake):
    fake.outage("a")
    with pytest.raises(UnreachableError, match="cannot reach a"):
        blocking.find_clusters(["a"], provider=fake)
    assert blocking.find_clusters(["a"], provider=fake, skip_unreachable=True) == []


@pytest.mark.parametrize(("given", "auth"), [("gpu1", None), (["a b"], None), (["a"], {"x": 1})])
async def test_bad_arguments_are_refused(fake, given, auth):
    with pytest.raises(ConfigError):
        await find_clusters(given, auth, provider=fake)


async def test_a_record_of_the_first_release_is_found_by_its_folders(home):
    folder = home / ".local/state/raycluster_sdk/old/127.0.0.1"
    folder.mkdir(parents=True)
    (folder / "record.json").write_bytes((RELEASED / "head.json").read_bytes())
    (found,) = await find_clusters(["127.0.0.1"])
    assert (found.name, found.hosts, found.running) == ("old", ("127.0.0.1",), ())


async def test_a_providers_type_is_no_provider():
    with pytest.raises(ConfigError, match="Provider object"):
        await find_clusters(["h"], provider="fake")
