import base64
import gzip
import hashlib
import json
import random
import shutil
import socket
import urllib.request

import bcrypt
import pytest

from raycluster_sdk.runners.engine.client import Engine, EngineRefusal
from raycluster_sdk.runners.engine.pulling import pull, registry_digest, repo_digests
from raycluster_sdk.runners.engine.registry import (
    CallerLogins,
    HostLogins,
    registry_of,
    split_image,
)
from raycluster_sdk.runners.process import ProcessRunner
from tests.support.containers import archive_of, closing, free_port, serving, unique, write_program
from tests.support.needs import require

# Its base64 differs between the standard and the URL alphabet.
PASSWORD = "hunter2:???>>>~~~"
KIND = "application/vnd.docker."


def encoded(password):
    return base64.b64encode(f"me:{password}".encode()).decode()


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    require(shutil.which("docker-registry"), "needs docker-registry")
    folder, port = tmp_path_factory.mktemp("registry"), free_port()
    (folder / "users").write_bytes(b"me:" + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)))
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
    }
    (folder / "config").write_text(json.dumps(config))
    with serving(["docker-registry", "serve", folder / "config"], ("127.0.0.1", port)):
        yield f"127.0.0.1:{port}"


def publish(image):
    """Puts a new build in the registry, unknown to the engine, and returns its digest."""
    host, path = image.split("/", 1)
    repository, tag = path.split(":")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(method, url, data=b"", kind="application/octet-stream"):
        headers = {"Authorization": f"Basic {encoded(PASSWORD)}", "Content-Type": kind}
        with opener.open(urllib.request.Request(url, data, headers, method=method)) as reply:
            return reply.headers

    def blob(data, kind):
        upload = send("POST", f"http://{host}/v2/{repository}/blobs/uploads/")["Location"]
        send("PUT", f"{upload}&digest={digest_of(data)}", data)
        return {"mediaType": KIND + kind, "size": len(data), "digest": digest_of(data)}

    layer = archive_of({unique(): random.Random(0).randbytes(1_000_000)})
    layers = {"type": "layers", "diff_ids": [digest_of(layer)]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "rootfs": layers}).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{KIND}distribution.manifest.v2+json",
        "config": blob(config, "container.image.v1+json"),
        "layers": [blob(gzip.compress(layer, 1), "image.rootfs.diff.tar.gzip")],
    }
    url = f"http://{host}/v2/{repository}/manifests/{tag}"
    reply = send("PUT", url, json.dumps(manifest).encode(), manifest["mediaType"])
    return reply["Docker-Content-Digest"]


@pytest.fixture
async def image(engine, registry):
    name = f"{registry}/team/{unique()}:1"
    yield name
    await engine.request("DELETE", f"images/{name}", missing_ok=True)


def write_config(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def ignore(done, total):
    pass


async def test_a_new_build_is_seen_without_pulling_it(home, engine, registry, image):
    write_config(home / ".docker", auths={f"http://{registry}/v2/": {"auth": encoded(PASSWORD)}})
    first, progress = publish(image), []
    assert await registry_digest(engine, image) == first
    assert await engine.request("GET", f"images/{image}/json", missing_ok=True) is None
    await pull(engine, image, lambda *pair: progress.append(pair))
    assert progress == sorted(progress)
    assert progress[-1][0] == progress[-1][1] > 1_000_000
    second = publish(image)
    assert await registry_digest(engine, image) == second != first
    assert repo_digests(await engine.request("GET", f"images/{image}/json")) == {first}
    await pull(engine, f"{split_image(image)[0]}@{first}", ignore)


@pytest.mark.parametrize("password", [None, "hunter3", PASSWORD])
async def test_a_failed_pull_names_the_image_and_the_host(home, engine, registry, image, password):
    if password:
        write_config(home / ".docker", auths={registry: {"auth": encoded(password)}})
    if password != PASSWORD:
        publish(image)
    assert await registry_digest(engine, image) is None
    with pytest.raises(EngineRefusal, match=f"cannot pull {image} on this machine") as caught:
        await pull(engine, image, ignore)
    assert f"docker login {registry}" in str(caught.value)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("valid", ["host", "caller"])
async def test_the_hosts_helper_or_the_callers_login_is_used(
    docker_socket, home, registry, image, valid
):
    passwords = {"host": "stale", "caller": "stale too", valid: PASSWORD}
    write_config(home / ".docker", auths={registry: {"auth": encoded(passwords["caller"])}})
    write_config(home / "host", credHelpers={registry: "test"}, credsStore="other")
    answer = json.dumps({"Username": "me", "Secret": passwords["host"]})
    write_program(home / "bin/docker-credential-test", f"cat >>~/asked; echo '{answer}'")
    variables = f"PATH=~/bin:$PATH DOCKER_CONFIG=~/host DOCKER_HOST=unix://{docker_socket}"
    (home / ".bashrc").write_text(f"export {variables}")
    digest = publish(image)
    async with closing(await Engine.on_host(ProcessRunner(), "gpu1")) as engine:
        await pull(engine, image, ignore)
        assert (home / "asked").read_text() == registry
        assert await registry_digest(engine, image) == digest


async def test_a_silent_registry_gives_no_digest(home, engine, clock):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        image = f"127.0.0.1:{silent.getsockname()[1]}/app"
        assert await clock.hurry(registry_digest(engine, image)) is None


HUB = "https://index.docker.io/v1/"


@pytest.mark.parametrize(
    ("config", "login"),
    [
        ({"auths": {HUB: {"auth": encoded("a:b")}}}, {"username": "me", "password": "a:b"}),
        ({"auths": {"docker.io": {"identitytoken": "t"}}}, {"identitytoken": "t"}),
        ({"credsStore": "token", "auths": {HUB: {}}}, {"identitytoken": HUB}),
        ({"credsStore": "gone; true", "auths": {HUB: {"auth": "?"}}}, None),
        ({"auths": {"docker.io.example": {"auth": encoded("a")}}}, None),
        ({"auths": [], "credHelpers": 1}, None),
    ],
)
@pytest.mark.parametrize("side", ["caller", "host"])
async def test_reads_each_kind_of_login(home, monkeypatch, config, login, side):
    write_config(home / ".docker", **config)
    script = """printf '{"Username": "<token>", "Secret": "%s"}' "$(cat)" """
    write_program(home / "bin/docker-credential-token", script)
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    (home / ".bashrc").write_text("PATH=~/bin:$PATH")
    on_host = HostLogins(ProcessRunner(), "host", str(home / ".docker"))
    found = await (on_host if side == "host" else CallerLogins()).find("docker.io")
    assert found == (login and login | {"serveraddress": HUB})


@pytest.mark.parametrize(
    ("name", "host", "parts"),
    [
        ("ubuntu", "docker.io", ("ubuntu", "latest")),
        ("team/ray:2.6", "docker.io", ("team/ray", "2.6")),
        ("localhost/ray", "localhost", ("localhost/ray", "latest")),
        ("box:5000/ray", "box:5000", ("box:5000/ray", "latest")),
        ("r.example/ray:1@sha256:ab", "r.example", ("r.example/ray", "sha256:ab")),
    ],
)
def test_splits_image_names(name, host, parts):
    assert (registry_of(name), split_image(name)) == (host, parts)
