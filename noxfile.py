"""`nox` runs the tests, the linters and the type checker."""

from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, group: str) -> None:
    # Test hosts see the environment read-only, so Ray would be compiled anew at every start.
    env = {"UV_COMPILE_BYTECODE": "1"} if group == "test" else {}
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, group), env=env)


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
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after `--` go to pytest; `-n 0` runs them in one process."""
    install(session, "test")
    session.run("pytest", "-n", "3", "--dist", "loadfile", "-m", "not slow", *session.posargs)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Run the tests that need no sshd, Docker or Ray."""
    install(session, "test")
    marks = "not (sshd or docker or ray or slow)"
    session.run("pytest", "-n", "2", "--dist", "loadfile", "-m", marks, *session.posargs)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the tests that wait for Ray's own time-outs, or start many clusters."""
    install(session, "test")
    session.run("pytest", "-m", "slow", *session.posargs)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Run the long test of random changes and faults."""
    install(session, "test")
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Measure speed on real hosts."""
    install(session, "test")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
