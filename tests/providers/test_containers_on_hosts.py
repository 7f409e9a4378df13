"""Containers on the engines of SSH hosts."""

import pytest

from raycluster_sdk import ApplyError, Cluster, ConflictError, EngineError
from raycluster_sdk.events import Progress
from tests.support.clusters import changed, kinds, node_ids, reasons
from tests.support.containers import serve_registry
from tests.support.real import engine_leftovers, leftovers

pytestmark = pytest.mark.ray


def in_containers(rack, workers=(1,), docker=None, **keys):
    section = {
        "image": rack.images.v1,
        "container_name": "ray",
        "run_options": rack.images.run_options,
    }
    return rack.config(0, workers, docker={**section, **(docker or {})}, **keys)


async def tag(cluster, host):
    return (await cluster.run("echo $IMAGE_TAG", host.ip)).stdout.strip()


async def test_a_new_image_is_really_used(docker_rack):
    head, worker, _ = rack = docker_rack
    config = in_containers(
        rack,
        initialization_commands=["echo >>on-host"],
        setup_commands=["echo $IMAGE_TAG >>/setups"],
    )
    events = []
    async with Cluster(config, on_event=events.append) as cluster:
        await cluster.up()
        before = await node_ids(cluster)
        assert not await cluster.plan()
        assert worker.run("docker inspect -f '{{.HostConfig.NetworkMode}}' ray") == "host\n"

        typo = "127.0.0.1:5000/app:lates"
        with pytest.raises(ApplyError, match=f"cannot pull {typo} on {worker.ip}"):
            await cluster.up(changed(config, docker={"worker_image": typo}))
        assert await node_ids(cluster) == before

        await serve_registry(worker)
        name = "127.0.0.1:5000/app:latest"

        def publish(image_tag):
            """The registry gets a new build, and the host keeps what it had."""
            had = worker.run(f"docker images -q {name}").strip()
            worker.run(f"[ -z '{had}' ] || docker tag {had} kept")
            layer = f"{rack.images.v1} dd if=/dev/urandom of=/blob bs=1M count=2"
            worker.run(f"docker run --name build --network none {layer}")
            worker.run(
                f"docker commit -c 'ENV IMAGE_TAG={image_tag}' build {name}; docker rm build"
            )
            worker.run(f"docker push {name} && docker rmi {name}")
            worker.run(f"[ -z '{had}' ] || docker tag {had} {name}")

        publish("first")
        plan = (await cluster.up(changed(config, docker={"worker_image": name}))).plan
        assert kinds(plan) == {worker.ip: "replace"}
        assert reasons(plan, worker.ip) == [f"image: {rack.images.v1} -> {name}"]
        assert (await cluster.run("cat /setups", worker.ip)).stdout == "first\n"
        assert not await cluster.plan()

        publish("second")
        images = sorted(worker.run("docker images -q").split())
        assert not await cluster.plan(changed(cluster.config, docker={"pull_before_run": False}))
        plan = await cluster.plan()
        assert reasons(plan, worker.ip)[0].startswith("image_id: ")
        assert sorted(worker.run("docker images -q").split()) == images
        await cluster.apply(plan)
        assert await tag(cluster, worker) == "second"
        assert not await cluster.plan()
        assert any(isinstance(event, Progress) and event.step == "pull" for event in events)

        rack.images.build(name, "ENV IMAGE_TAG=built-here", host=worker)
        assert kinds(await cluster.plan()) == {worker.ip: "replace"}
        assert (await node_ids(cluster))[head.ip] == before[head.ip]
        assert worker.path("~/on-host").read_text() == "\n"
        await cluster.down()
    assert (
        leftovers(head)
        == engine_leftovers(lambda line: head.run(f"docker {line}"), rack.cluster_name)
        == []
    )


@pytest.mark.slow
async def test_mounts_and_drift(docker_rack, tmp_path):
    _, worker, _ = rack = docker_rack
    (tmp_path / "app").mkdir(mode=0o700)
    for name in ("app/main.py", "settings"):
        (tmp_path / name).write_text("1")
        (tmp_path / name).chmod(0o600)
    mounts = {"~/app": str(tmp_path / "app"), "/etc/app/settings": str(tmp_path / "settings")}
    for target in ("~/.cache/hub/models", "/srv/nested", "/srv/nested/a/b"):
        mounts[target] = str(tmp_path / "app")
    config = in_containers(
        rack, docker={"image": rack.images.nonroot}, file_mounts=mounts, min_workers=0
    )

    async def on_worker(command):
        return (await cluster.run(command, worker.ip)).stdout

    async with Cluster(config) as cluster:
        await cluster.up()
        await cluster.scale(1)
        await on_worker("printf result >/home/ray/app/out")
        await on_worker("mkdir ~/.cache/pip ~/.cache/hub/more /srv/nested/a/c && ! mkdir /srv/new")

        assert (await cluster.scale(0)).deleted == ()
        assert worker.run("docker ps -aq") == ""
        assert not await cluster.plan()
        await cluster.scale(1)
        for name in ("app/main.py", "settings"):
            (tmp_path / name).write_text("2")
        assert set(kinds((await cluster.up()).plan).values()) == {"sync"}
        read = "cat ~/app/main.py /etc/app/settings ~/app/out"
        assert await on_worker(read) == "22result"
        assert set(
            kinds(
                await cluster.plan(changed(config, file_mounts={"/more": str(tmp_path)}))
            ).values()
        ) == {"replace"}

        worker.run("echo A=1 >vars")
        options = ["--env-file ~/vars", "-e", "ID=$(id -u)"]
        plan = (await cluster.up(changed(config, docker={"worker_run_options": options}))).plan
        assert kinds(plan) == {worker.ip: "replace"}
        assert await on_worker(f"{read}; echo $A $ID") == f"22result1 {worker.run('id -u')}"
        assert not await cluster.plan()

        worker.reboot()
        assert "the host rebooted at" in (await cluster.status()).nodes[1].detail
        await cluster.download_logs(tmp_path / "logs", worker.ip)
        assert "raylet" in (tmp_path / "logs/raylet.out").read_text()
        plan = (await cluster.up()).plan
        assert kinds(plan) == {worker.ip: "restart"}
        assert "container: stopped -> running" in reasons(plan, worker.ip)
        assert await on_worker(read) == "22result"

        worker.run("echo A=2 >vars")
        assert kinds(await cluster.plan()) == {worker.ip: "replace"}
        worker.run("docker rm -f ray")
        assert reasons(await cluster.plan(), worker.ip)[0] == "container: gone -> running"
        theirs = worker.run(f"docker run -d --name ray --network none {rack.images.v1} sleep 1000")
        with pytest.raises(ConflictError, match="the container ray is not ours"):
            await cluster.up()
        assert worker.run("docker ps -q --no-trunc") == theirs
        await cluster.up(force=True)
        assert await on_worker(read) == "22result"

        # The worker's containers go although the config no longer speaks of Docker or of it.
        async with Cluster(rack.config(0, ())) as other:
            await other.down()
    for host in rack:
        assert host.run("docker ps -aq; docker volume ls -q") == ""
        assert leftovers(host) == []


async def test_a_host_without_an_engine(rack):
    async with Cluster(rack.config(workers=(), docker={"image": "app:1"})) as cluster:
        with pytest.raises(EngineError, match=rack[0].ip):
            await cluster.plan()
        assert not (await cluster.down()).plan


async def test_an_image_whose_entrypoint_fails(docker_rack):
    host = docker_rack[0]
    image = docker_rack.images.build("broken", 'ENTRYPOINT ["false"]', host=host)
    async with Cluster(in_containers(docker_rack, (), {"image": image})) as cluster:
        with pytest.raises(ApplyError, match="ended at once with status 1"):
            await cluster.up()
        await cluster.down()
    assert host.run("docker ps -aq; docker volume ls -q") == ""


@pytest.mark.parametrize("trouble", ["restarts for ever", "has lost its bash"])
async def test_a_container_that_runs_no_commands_is_still_replaced(docker_rack, trouble):
    host, images = docker_rack[0], docker_rack.images
    good = in_containers(docker_rack, (), setup_commands=["echo fine; false"])
    bad = changed(good, setup_commands=["rm /usr/bin/bash; false"])
    if trouble == "restarts for ever":
        image = images.build("broken", 'ENTRYPOINT ["false"]', host=host)
        bad = changed(good, docker={"image": image, "run_options": ["--restart always"]})
    async with Cluster(bad) as cluster:
        with pytest.raises(ApplyError):
            await cluster.up()
        with pytest.raises(ApplyError, match=r"\| fine"):
            await cluster.up(good)
        await cluster.down()
    assert host.run("docker ps -aq; docker volume ls -q") == ""
