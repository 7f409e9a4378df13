"""The claims that 0.1 wrote are honoured, and what says that a cluster is down stays readable."""

from pathlib import Path

import pytest

from raycluster_sdk import ClusterConfig, UnreachableError
from raycluster_sdk.model.record import decode
from raycluster_sdk.providers.pool.claims import _parse, _parse_notes
from tests.support.clusters import node_ids, steps

HERE = Path(__file__).parent
CONFIG = ClusterConfig.from_dict(
    {"cluster_name": "demo", "provider": {"type": "pool", "hosts": list("abcde")}, "min_workers": 3}
)


@pytest.fixture
async def cluster(running, fake):
    """Of its four claims, the last says nothing of the head. There are no notes."""
    cluster = await running(CONFIG)
    for name, host in fake._world.hosts.items():
        host.pool_notes.clear()
        if host.claim:
            token, body = (HERE / "pool_1" / f"claim-{name}").read_text().splitlines()
            host.claim = token, _parse(body)
    fake._pool = fake._new_pool()
    return cluster


async def test_such_a_cluster_is_taken_over_without_a_restart(cluster, fake):
    before = await node_ids(cluster)
    await cluster.up()
    assert (steps(fake), await node_ids(cluster), len(before)) == ([], before, 4)
    assert all(host.pool_notes for host in fake._world.hosts.values())


@pytest.mark.parametrize(
    ("hidden", "listed"), [("a", "abcde"), ("abc", "abcde"), ("abc", "abcdefgh"), ("", "defg")]
)
async def test_it_gets_no_second_head(cluster, connect, fake, hidden, listed):
    for host in hidden:
        fake.outage(host)
    provider = {"type": "pool", "hosts": list(listed)}
    with pytest.raises(UnreachableError, match=r"forget\('head'\)"):
        await connect(ClusterConfig.from_dict({**CONFIG.to_dict(), "provider": provider})).up()
    assert steps(fake) == []


def test_a_note_and_a_record_of_a_cluster_that_is_down():
    (note,) = _parse_notes([(HERE / "pool_1" / "note").read_text(), "{", "[]"])
    assert (note.down, note.places["head"].address, note.forgotten) == (True, "a", ("e",))
    record = decode((HERE / "version_1" / "head_taken_down.json").read_bytes(), "h")
    assert (record.roster.down, record.roster.former_heads) == (True, ("a",))
    assert record.build == record.roster.builds["h"] == ("app:1", "sha256:" + "ab" * 32)
