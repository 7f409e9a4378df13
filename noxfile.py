"""`nox` runs the linters, the type checker, the docs' build, the tests, and an older Ray's test.

Sessions install the versions in .ci/constraints.txt, which `nox -s pin` renews.
"""

import re
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
CONSTRAINTS = Path(".ci/constraints.txt")
RAY_VERSIONS = ("2.40", "2.44", "2.49", "2.53", "2.57", "newest")
NO_SERVERS = "not (sshd or docker or ray or slow)"
# Test hosts see the environment read-only, so Ray would be compiled anew at every start.
COMPILED = {"UV_COMPILE_BYTECODE": "1"}


def requirements(*groups: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *groups)


def install(session: nox.Session, group: str) -> None:
    env = COMPILED if group == "test" else {}
    session.install("-c", str(CONSTRAINTS), "-e", ".", *requirements(group), env=env)


def pytest(session: nox.Session, marks: str, processes: int) -> None:
    session.run("pytest", "-n", str(processes), "--dist", "loadfile", "-m", marks, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting, the direction of imports and the shell scripts."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")
    session.run("shellcheck", "--shell=bash", ".ci/run", *Path("raycluster_sdk").rglob("*.sh"))


@nox.session
def types(session: nox.Session) -> None:
    """Check the type annotations."""
    install(session, "types")
    session.run("mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual and the API reference into build/site. A warning fails the build."""
    # The docstrings are read from the source, so the library itself is not installed.
    session.install("-c", str(CONSTRAINTS), *requirements("docs"))
    session.run("mkdocs", "build", *session.posargs, env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after `--` go to pytest; `-n 0` runs them in one process."""
    install(session, "test")
    # With a third cluster starting on two cores, Ray's own time-outs fire.
    pytest(session, "not slow", 2)


@nox.session(default=False)
@nox.parametrize("version", RAY_VERSIONS, ids=RAY_VERSIONS)
def ray_version(session: nox.Session, version: str) -> None:
    """Run one cluster's life, with jobs, a drain, autoscaling and Serve, on one version of Ray."""
    one_life(session, version, with_serve=True)


def one_life(session: nox.Session, version: str, *, with_serve: bool) -> None:
    ray = f"ray[default{',serve' * with_serve}]" + ("" if version == "newest" else f"=={version}.*")
    # Each Ray has its own limits on what it depends on, so these are free to differ.
    free = ("ray==", "click==", "protobuf==")
    pins = Path(session.create_tmp(), "constraints.txt")
    lines = CONSTRAINTS.read_text().splitlines(keepends=True)
    kept = "".join(line for line in lines if not line.startswith(free))
    # An older Serve reads FieldDescriptor.label, which protobuf 7 has dropped.
    pins.write_text(kept + ("" if version == "newest" else "protobuf<7\n"))
    # Serve 2.57 imports jinja2 without asking for it.
    tools = ("pip", "pytest", "pytest-asyncio", "pytest-timeout", "jinja2")
    session.install("--upgrade", "-c", str(pins), "-e", ".", ray, *tools, env=COMPILED)
    quick = ("-k", "not serve_hook and not late_dashboard")
    chosen = ("tests/workloads/test_metrics.py",) if with_serve else quick
    session.run("pytest", "tests/matrix", *chosen, *session.posargs)


@nox.session
def older_ray(session: nox.Session) -> None:
    """Run `ray_version`, without Serve, on the older Ray that every change is checked against."""
    # Serve slows down every start of Ray, and CI has no time for that.
    one_life(session, "2.49", with_serve=False)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Run the tests that need no sshd, Docker or Ray."""
    install(session, "test")
    pytest(session, NO_SERVERS, 2)


@nox.session(default=False, python=nox.project.python_versions(PROJECT))
def pythons(session: nox.Session) -> None:
    """Run the quick tests on each supported Python. `-- -m "not slow"` runs more."""
    install(session, "test")
    pytest(session, NO_SERVERS, 2)


@nox.session(default=False, venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """Run the quick tests with the oldest version that each of our dependencies may have."""
    project = PROJECT["project"]
    ours = (*project["dependencies"], *project["optional-dependencies"]["progress"])
    floors = [re.sub(r">=([\w.]+).*", r"==\1", each) for each in ours]
    # Ray asks for more than our floors, and neither the caller nor these tests need it.
    tools = [each for each in requirements("test") if not each.startswith("ray")]
    session.install("-e", ".", *floors, *tools, env=COMPILED)
    pytest(session, NO_SERVERS, 2)


@nox.session(default=False)
def newest(session: nox.Session) -> None:
    """Run the quick tests with the newest version of everything."""
    session.install("--upgrade", "-e", ".", *requirements("test"), env=COMPILED)
    pytest(session, NO_SERVERS, 2)


@nox.session(default=False)
def pin(session: nox.Session) -> None:
    """Write the newest versions of everything to .ci/constraints.txt."""
    session.install("uv")
    wanted = Path(session.create_tmp(), "requirements.in")
    extras = ("ray[serve]", "nox", "pip")
    wanted.write_text("\n".join((*requirements(*PROJECT["dependency-groups"]), *extras)))
    session.run(
        *("uv", "pip", "compile", "pyproject.toml", str(wanted), "--quiet", "--upgrade"),
        *("--no-header", "--no-annotate", "--output-file", str(CONSTRAINTS)),
    )


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the tests that wait for Ray's own time-outs, or start many clusters."""
    install(session, "test")
    # Ray's `pip` runtime environments use the pip of the environment that Ray runs in.
    session.install("-c", str(CONSTRAINTS), "pip")
    elsewhere = ("--ignore", "tests/matrix", "--ignore", "tests/workloads")
    session.run("pytest", "-m", "slow", *elsewhere, *session.posargs)


@nox.session(default=False)
def workloads(session: nox.Session) -> None:
    """Roll changes through clusters that run Ray Serve under traffic, Train, Tune and Data."""
    install(session, "test")
    # Serve is kept out of the other sessions, since it slows down every `ray` command.
    session.install("-c", str(CONSTRAINTS), "ray[data,serve]", env=COMPILED)
    # The Ray that a handover starts from. See `one_life` for its other packages.
    older = Path(session.virtualenv.location, "older-ray")
    session.install("uv")
    session.run("uv", "venv", "--quiet", "--clear", "--python", f"{session.bin}/python", older)
    packages = ("ray[default,serve]==2.57.*", "protobuf<7", "jinja2")
    session.run("uv", "pip", "install", "--quiet", "--python", older, *packages, env=COMPILED)
    session.run("pytest", "tests/workloads", *session.posargs)


@nox.session(default=False)
def simulation(session: nox.Session) -> None:
    """Run 10,000 seeds of callers and faults on the fake's hosts."""
    install(session, "test")
    session.run("python", "-m", "tests.simulation", *session.posargs, env={"PYTHONHASHSEED": "0"})


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Run the long test of random changes and faults."""
    install(session, "test")
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Measure speed on real hosts."""
    install(session, "test")
    if "door" in session.posargs:
        # Serve slows down every `ray` command, so its row is measured only when it is named.
        session.install("-c", str(CONSTRAINTS), "ray[serve]", env=COMPILED)
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
