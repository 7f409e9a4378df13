"""What a release stored opens in every later one, and an upgrade restarts no node.

The samples were written by the first release that had their format. Never regenerate them: add a
folder for a new version.
"""

import json
from pathlib import Path

import attrs
import pytest

from raycluster_sdk import Cluster, ClusterConfig, FakeProvider, FormatError, Plan
from raycluster_sdk.model.names import digest, slug
from raycluster_sdk.model.record import decode, encode
from raycluster_sdk.node.cluster_network import ClusterNetwork
from raycluster_sdk.node.container import NodeContainer
from raycluster_sdk.node.labels import node_labels
from raycluster_sdk.node.node_shell import NodeShell, container_folder
from raycluster_sdk.updater.decide.resolve import Layout
from tests.support.drivers import model_of

VERSIONS = sorted(Path(__file__).parent.glob("version_*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def config(folder, tmp_path, monkeypatch):
    """The mounted file is made here, since its mode counts and a checkout does not keep that."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text("pass\n")
    (tmp_path / "app/main.py").chmod(0o644)
    return ClusterConfig.from_yaml(folder / "cluster.yaml")


@pytest.mark.parametrize("sample", ["head", "head_with_gcs_port", "gpu"])
async def test_stored_records_still_match_their_config(folder, config, sample):
    node = sample.partition("_")[0]
    data = (folder / f"{sample}.json").read_bytes()
    stored = decode(data, node)
    assert stored.gcs_port == json.loads(data)["record"].get("gcs_port")
    assert decode(encode(stored), node) == stored
    assert [member.name for member in stored.roster.members] == ["head", "gpu"]
    fake = FakeProvider()
    async with Cluster(config, provider=fake) as cluster:
        await cluster.up()
        model = model_of(fake, node, config.cluster_name)
        live = {
            name: getattr(model.record, name) for name in ("gcs_epoch", "container_id", "roster")
        }
        model.record = attrs.evolve(stored, **live)
        assert not await cluster.plan()


async def test_a_saved_plan_opens_whole(folder, config):
    plan = Plan.from_json((folder / "plan.json").read_text())
    async with Cluster(config) as cluster:
        fresh = await cluster.plan()
    assert [(x.node, x.kind, x.steps) for x in plan.actions] == [
        (x.node, x.kind, x.steps) for x in fresh.actions
    ]
    assert Plan.from_json(plan.to_json()) == plan


def test_nodes_are_looked_for_under_the_same_names():
    config = ClusterConfig.from_dict({"cluster_name": "my cluster", "provider": {"type": "fake"}})
    spec = Layout(config).spec("worker-0")
    assert (slug("ops@gpu1:2222"), digest("x", 8)) == ("ops-gpu1-2222-daf488c8", "ba2df490")
    assert (
        NodeShell(spec, None).folder("/h")
        == "/h/.local/state/raycluster_sdk/my-cluster-6f351eb6/worker-0"
    )
    assert container_folder(spec) == "/var/lib/raycluster_sdk/my-cluster-6f351eb6/worker-0"
    container = NodeContainer(spec, None, "docker", None)
    assert container.name == "raycluster-my-cluster-6f351eb6-worker-0"
    assert container.volumes.name_for("~/app") == "raycluster-my-cluster-6f351eb6-worker-0-7097b687"
    assert node_labels(spec) == {
        "raycluster.cluster": "my cluster",
        "raycluster.provider": "docker",
        "raycluster.node": "worker-0",
    }
    assert ClusterNetwork(None, "my cluster", True).name == "raycluster-my-cluster-6f351eb6-2390a9"


def test_keys_that_a_later_release_adds_are_passed_over(folder):
    def resealed(stored):
        return json.dumps({**stored, "checksum": digest(stored["record"])}).encode()

    stored = json.loads((folder / "gpu.json").read_text())
    original = decode(resealed(stored), "gpu")
    body = stored["record"]
    for part in (body, body["roster"], body["roster"]["members"][0]["login"]):
        part["new"] = 1
    assert decode(resealed(stored), "gpu") == original
    body["pending"] = ["a new step"]
    with pytest.raises(FormatError, match="Upgrade"):
        decode(resealed(stored), "gpu")
