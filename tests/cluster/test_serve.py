"""`serve` on the fake. tests/workloads has it on real Ray, under load."""

import pytest

from raycluster_sdk import NotRunningError
from tests.support.clusters import counted, hosts, steps

SECRET = "hf_abcdefghijklmnop"


def application(name="api", replicas=2, **keys):
    deployments = [{"name": "Model", "num_replicas": replicas}]
    basics = {"name": name, "import_path": "app:main", "route_prefix": f"/{name}"}
    return {**basics, "deployments": deployments, **keys}


def serve(*applications, **keys):
    return {"config": {"applications": list(applications or [application()]), **keys}}


async def shown(cluster):
    return {x.name: (x.state, x.running, x.wanted) for x in (await cluster.status()).applications}


@pytest.mark.parametrize("make", [hosts, counted])
async def test_up_deploys_and_down_removes_the_door(make, fake, connect):
    cluster = connect(make(serve=serve(), hooks={"on_ready": ["true"]}))
    await cluster.up()
    assert await shown(cluster) == {"api": ("RUNNING", 2, 2)}
    assert "Application api at /api: RUNNING, 2 of 2 replicas" in str(await cluster.status())
    assert await cluster.serve_url() == "http://fake.invalid:8000"
    assert (fake.request("/api/x"), fake.request("/apix")) == ({"a": 200}, {"a": 404})
    assert [x.split()[1] for x in steps(fake)][-2:] == ["serve", "on_ready"]
    assert not await cluster.plan()
    await cluster.down()
    with pytest.raises(NotRunningError):
        fake.request()
