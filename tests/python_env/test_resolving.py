"""The real uv on the calling machine, with fake nodes."""

import asyncio
import base64
import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import attrs
import pytest
from aiohttp import web
from uv import find_uv_bin

from raycluster_sdk import ConfigError, FakeProvider
from raycluster_sdk.model.record import encode
from raycluster_sdk.node import uv
from tests.support.clusters import counted, eventually, hosts, kinds, reasons
from tests.support.containers import write_program
from tests.support.drivers import altering, intercept, model_of


class WithRealUv(FakeProvider):
    def __init__(self):
        super().__init__()
        intercept(self, resolve=lambda _, node, wanted: uv.resolve(wanted))
        intercept(self, perform=self._perform, save=self._save)

    async def _perform(self, method, node, *args, **records):
        self.environment = node.spec.settings.python_env
        return await method(*args, **records)

    async def _save(self, method, node, record):
        self.stored = encode(record).decode()
        await method(record)


@pytest.fixture
def fake():
    return WithRealUv()


@pytest.fixture
def config(wheels):
    wheels.add_hollow_ray()
    return lambda **keys: hosts("", python_env={"uv_args": wheels.uv_args, **keys})


async def test_pins_are_for_the_nodes_and_stay_until_asked(connect, fake, wheels, config):
    needs = ("demo<3", "absent; sys_platform == 'win32'", "new; python_version >= '3.14'")
    wheels.add("app", "1.0", *needs)
    wheels.add("new", "1.0")
    cluster = connect(config(python="3.14", packages=["App"]))
    await cluster.up()
    assert fake.environment.pins.packages == ("app==1.0", "demo==2.0", "new==1.0", "ray==2.61.0")
    wheels.add("demo", "2.5")
    wheels.add_hollow_ray("2.62.0")
    assert not await cluster.plan(config(python="3.14", packages=["app", "demo"]))
    upgrading = [*wheels.uv_args, "--upgrade-package", "demo"]
    plan = await cluster.plan(config(python="3.14", packages=["app"], uv_args=upgrading))
    assert reasons(plan, "h") == ["python_env: demo==2.0 -> demo==2.5"]


@pytest.mark.parametrize(("glibc", "version"), [(30, "2.0"), (36, "3.0"), (0, "4.0")])
async def test_wheels_fit_the_nodes_system(connect, fake, wheels, config, glibc, version):
    for release, tag in (("3.0", "34_aarch64"), ("4.0", "39_aarch64"), ("5.0", "17_x86_64")):
        wheels.add("demo", release, platform=f"manylinux_2_{tag}")
    altering(fake, lambda _, state: attrs.evolve(state, architecture="aarch64", glibc=glibc))
    assert f"demo=={version}" in str(await connect(config(packages=["demo"])).plan())


async def test_what_cannot_be_resolved_is_named(connect, config):
    with pytest.raises(ConfigError, match=r"(?s)python_env: uv could not resolve.*demo==7"):
        await connect(config(packages=["demo==7"])).plan()
    with pytest.raises(ConfigError, match="calling machine, which lacks /no/wheels"):
        await connect(config(uv_args=["--no-index", "-f", "/no/wheels"])).plan()


@pytest.mark.ray
async def test_match_caller(connect, fake, wheels, config):
    wheels.add_hollow_ray(metadata.version("ray"))
    wheels.add_hollow_ray("99.0")
    await connect(config(match_caller=True)).up()
    pins = fake.environment.pins
    assert (pins.python, pins.ray) == (platform.python_version(), metadata.version("ray"))
    with pytest.raises(ConfigError, match=r"have ray==99\.\*, but the calling process has Ray"):
        await connect(config(match_caller=True, packages=["ray==99.*"])).plan()


async def test_a_requirements_file_with_includes_and_hashes(
    connect, fake, wheels, config, tmp_path
):
    hashed = hashlib.sha256(wheels.add("app", "1.0", "demo").read_bytes()).hexdigest()
    (tmp_path / "bounds.txt").write_text("demo<2\nunused==1\n", encoding="utf-16")
    (tmp_path / "more.txt").write_text(f"app==1.0 \\\n  --hash=sha256:{hashed}  # why\n")
    main = tmp_path / "main.txt"
    main.write_text(f"--no-index\n-f {wheels.folder.name}\n-r more.txt\n-c bounds.txt\n")
    cluster = connect(config(requirements=main, uv_args=[]))
    await cluster.up()
    assert fake.environment.requirements.splitlines() == [
        f"app==1.0 --hash=sha256:{hashed}",
        "demo==1.0",
        "ray==2.61.0",
    ]
    (tmp_path / "bounds.txt").write_text("demo>1")
    assert reasons(await cluster.plan(), "h") == ["python_env: demo==1.0 -> demo==2.0"]
    for text, said in (("\n-e .", "more.txt, line 2: .* path"), ("-r main.txt", "includes itself")):
        (tmp_path / "more.txt").write_text(text)
        with pytest.raises(ConfigError, match=said):
            await cluster.plan()


async def test_files_in_uv_args_count_by_their_content(connect, config, wheels, home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "bounds.txt").write_text("demo<2")
    bounded = config(packages=["demo"], uv_args=[*wheels.uv_args, "--constraints=bounds.txt"])
    cluster = connect(bounded)
    assert "demo==1.0" in str((await cluster.up()).plan)
    (home / "bounds.txt").write_text("demo>1")
    assert reasons(await cluster.plan(), "h") == ["python_env: demo==1.0 -> demo==2.0"]
    (home / "bounds.txt").unlink()
    with pytest.raises(ConfigError, match=r"cannot read .*bounds\.txt"):
        await cluster.plan()


@pytest.fixture(params=["packages", "project"])
def by_processor(request, wheels, tmp_path):
    """A section with a package whose needs depend on the processor, as torch's do."""
    wheels.add_hollow_ray()
    wheels.add("cuda", "1.0")
    wheels.add("app", "1.0", "cuda; platform_machine == 'x86_64'")
    if request.param == "packages":
        return {"packages": ["app"], "uv_args": wheels.uv_args}
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\n'
        'dependencies = ["ray", "app"]\n'
    )
    argv = [find_uv_bin(), "lock", "-q", "--no-index", "-f", wheels.folder.as_uri()]
    subprocess.run(argv, cwd=tmp_path, check=True)
    return {"project": tmp_path}


def have_cuda(fake, *names):
    records = {name: model_of(fake, name).record.fields["python_env"] for name in names}
    return [name for name, items in records.items() if "cuda==1.0" in [x.shown for x in items]]


async def test_mixed_nodes_each_get_their_own(connect, fake, by_processor):
    kind = {"h": "aarch64", "a": "aarch64", "b": "x86_64"}
    altering(fake, lambda node, state: attrs.evolve(state, architecture=kind[node.name]))
    await connect(hosts("a", python_env=by_processor)).up()
    cluster = connect(hosts("ab", python_env=by_processor))
    assert kinds((await cluster.up()).plan) == {"b": "create"}
    assert have_cuda(fake, *kind) == ["b"]
    assert not await cluster.plan()


async def test_machines_that_come_later_get_their_own(connect, fake, by_processor, monkeypatch):
    kind = {"head": "aarch64", "worker-0": "x86_64", "worker-1": "aarch64"}
    monkeypatch.setattr(platform, "machine", lambda: "arm64")

    def once_there(node, state):
        return attrs.evolve(state, architecture=kind[node.name] if state.container else "")

    altering(fake, once_there)
    cluster = connect(counted(2, python_env=by_processor))
    await cluster.up()
    assert have_cuda(fake, *kind) == ["worker-0"]
    assert not await cluster.plan()


async def test_logins_reach_the_index_and_nothing_else(connect, fake, wheels, config, monkeypatch):
    monkeypatch.delenv("UV_OFFLINE")
    passwords = {"hunter22", "rotated33"}

    async def serve(request):
        login = base64.b64decode(request.headers.get("Authorization", "x ").split(" ")[1])
        if login.decode().partition(":")[2] not in passwords:
            raise web.HTTPUnauthorized
        name = request.match_info["name"]
        if name.endswith(".whl"):
            return web.FileResponse(wheels.folder / name)
        links = (f'<a href="/{x.name}">{x.name}</a>' for x in wheels.folder.glob(f"{name}-*"))
        return web.Response(text="".join(links), content_type="text/html")

    app = web.Application()
    app.add_routes([web.get("/{name}", serve), web.get("/{name}/", serve)])
    server = web.AppRunner(app)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()

    def private(password, *packages):
        url = f"http://me:{password}@127.0.0.1:{server.addresses[0][1]}"
        direct = f"demo @ {url}/demo-1.0-py3-none-any.whl?signature={password}"
        return config(packages=[direct, *packages], uv_args=[f"--index-url={url}"])

    try:
        events = []
        cluster = connect(private("hunter22"), on_event=events.append)
        result = await cluster.up()
        assert not await cluster.plan(private("rotated33"))
        with pytest.raises(ConfigError) as caught:
            await cluster.plan(private("hunter22", "absent"))
    finally:
        await server.cleanup()
    built = fake.environment
    assert built.requirements.count("hunter22") == 2
    assert "hunter22" in built.sources.variables["UV_INDEX_URL"]
    shown = (
        built,
        events,
        result.plan.to_json(),
        fake.stored,
        caught.value,
        cluster.config.python_env,
    )
    assert "hunter22" not in repr(shown)


async def test_check_resolves_and_claims_no_more(connect, config):
    report = await connect(config(packages=["dmeo"])).check()
    (problem,) = [each for each in report.findings if not each.ok]
    assert (problem.node, problem.subject) == ("h", "ray")
    assert "uv could not resolve" in problem.message
    assert "dmeo" in problem.message
    report = await connect(config(packages=["demo"])).check()
    assert report.ok
    (said,) = [each.message for each in report.findings if each.subject == "ray"]
    assert said.startswith("could not be checked")


async def test_a_cancelled_uv_takes_its_builds_along(tmp_path, monkeypatch):
    write_program(tmp_path / "uv", "sleep 8 & echo $! >pid.new; mv pid.new pid; wait")
    monkeypatch.setattr("uv.find_uv_bin", lambda: str(tmp_path / "uv"))
    exporting = asyncio.create_task(uv.workspace_root(tmp_path))
    await eventually((tmp_path / "pid").exists, 5)
    exporting.cancel()
    await asyncio.wait([exporting])
    build = Path("/proc", (tmp_path / "pid").read_text().strip(), "cwd")
    await eventually(lambda: not build.exists(), 3)


async def test_an_included_url_is_refused_without_its_login(connect, config, tmp_path, monkeypatch):
    monkeypatch.setenv("PASS", "hunter2hunter2")
    (tmp_path / "main.txt").write_text("-r https://me:${PASS}@example.invalid/more.txt\n")
    with pytest.raises(ConfigError) as raised:
        await connect(config(requirements=tmp_path / "main.txt")).plan()
    assert "hunter2" not in str(raised.value)
    assert "main.txt, line 1: only files can be included" in str(raised.value)
