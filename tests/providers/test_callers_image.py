"""Images from the calling machine, and copies to a container's host. No Ray is started."""

import pytest

from raycluster_sdk import ApplyError, ConfigError, NotRunningError
from raycluster_sdk.events import Progress
from raycluster_sdk.node.callers_image import is_same_build
from tests.support.clusters import changed, counted, hosts, kinds
from tests.support.real import taken_down


async def test_an_image_is_streamed_to_the_engines_that_lack_it(docker_rack, monkeypatch, tmp_path):
    head, worker, caller = docker_rack.hosts
    monkeypatch.setenv("DOCKER_HOST", f"unix://{caller.path('/run/docker.sock')}")
    # Its registry is a closed port of each host.
    image = docker_rack.images.build("127.0.0.1:9/app:1", "ENV BUILD=first", host=caller)
    config = docker_rack.config(workers=(1,), docker={"image": image}, setup_commands=["exit 7"])
    sending, events = changed(config, docker={"image_source": "caller"}), []

    async def up_to_setup():
        events.clear()
        with pytest.raises(ApplyError, match="exit 7"):
            await cluster.up(sending)
        return {each.node for each in events if isinstance(each, Progress) and each.step == "pull"}

    async with taken_down(config, on_event=events.append) as cluster:
        with pytest.raises(ApplyError, match=r"docker\.image_source: caller"):
            await cluster.up()
        with pytest.raises(ApplyError, match="its engine has no such image"):
            await cluster.up(changed(sending, docker={"image": "absent:1"}))
        held = changed(config, docker={"image_source": "engine"})
        with pytest.raises(ApplyError, match="may not pull it"):
            await cluster.up(held)
        assert "may not pull it" in str(await cluster.check())

        assert await up_to_setup() == {head.ip, worker.ip}
        last = [each for each in events if isinstance(each, Progress)][-1]
        assert last.done == last.total > 2**20
        assert "replace" not in kinds(await cluster.plan()).values()
        with pytest.raises(ApplyError, match="exit 7"):
            await cluster.up(held, replace=["head"])
        assert await up_to_setup() == set()

        docker_rack.images.build(image, "ENV BUILD=second", host=caller)
        assert set(kinds(await cluster.plan()).values()) == {"replace"}
        await up_to_setup()
        assert (await cluster.run("echo $BUILD")).stdout == "second\n"
        caller.run(f"docker rmi {image}")
        assert "replace" not in kinds(await cluster.plan()).values()

        await copies_go_where_they_are_sent(cluster, tmp_path)
        assert head.run("cat ~/note; stat -c %U ~/note") == f"host{docker_rack.user}\n"


async def copies_go_where_they_are_sent(cluster, folder):
    for where in ("host", "container"):
        (folder / "note").write_text(where)
        await cluster.upload(folder / "note", "~/note", where=where)
    for where, text in {"host": "host", "container": "container", "auto": "container"}.items():
        await cluster.download("~/note", folder / "back", where=where)
        assert (folder / "back").read_text() == text


async def test_where_on_the_fake(running, tmp_path):
    cluster = await running(hosts(docker={"image": "app:1"}))
    await copies_go_where_they_are_sent(cluster, tmp_path)
    with pytest.raises(ConfigError, match="where must be"):
        await cluster.upload(tmp_path, "x", where="inside")
    with pytest.raises(NotRunningError, match="with no host"):
        await (await running(counted(cluster_name="one"))).upload(tmp_path, "x", where="host")
    await cluster.down()
    with pytest.raises(NotRunningError, match="has no image, so it runs in no container"):
        await (await running(hosts(cluster_name="bare"))).download("x", tmp_path, where="container")


def test_a_build_is_known_in_another_image_store():
    def image(id, created="2025-01-01T10:00:00.123456789Z", **settings):
        return {"Id": id, "RootFS": {"Layers": ["a"]}, "Created": created, "Config": settings}

    ours = image("1", Env=["A=1"], User="", Labels=None)
    assert is_same_build(ours, image("2", "2025-01-01T11:00:00.123456789+01:00", Env=["A=1"]))
    assert not is_same_build(ours, image("2", Env=["A=2"]))
    assert not is_same_build(ours, image("2", "2025-01-02T10:00:00Z", Env=["A=1"]))
