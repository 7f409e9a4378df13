"""Building the package, and installing it where the checkout cannot be seen."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.needs import require

PROJECT = Path(__file__).parents[2]
# From before any test gets an empty HOME: uv finds its settings and its cache through these.
_USERS_ENV = {**os.environ, "UV_PYTHON_DOWNLOADS": "never"}
_PYENV = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
_NOT_SOURCE = (".git", ".nox", ".venv", ".hypothesis", ".*_cache", "__pycache__", "dist")
_STRAYS = ("cluster.yaml", "id_ed25519", "scratch/notes.md")


def call(*argv, cwd, env):
    done = subprocess.run(
        argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{argv}\n{done.stdout}{done.stderr}"
    return done


class Builds:
    """The working tree as a wheel, an sdist and a git URL, made in a copy with stray files."""

    def __init__(self, folder):
        self._folder, self._installs = folder, {}
        path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
        self._uv_program = shutil.which("uv", path=path)
        require(self._uv_program and shutil.which("git"), "uv or git is missing")
        self.copy = folder / "copy"
        shutil.copytree(PROJECT, self.copy, ignore=shutil.ignore_patterns(*_NOT_SOURCE))
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for words in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
            call("git", *words, cwd=self.copy, env={"PATH": os.environ["PATH"]})
        for name in _STRAYS:
            (self.copy / name).parent.mkdir(exist_ok=True)
            (self.copy / name).write_text("stray")
        self._uv("build", "--sdist", "--wheel", "--python", sys.executable, "-o", "dist", self.copy)
        [self.wheel], [self.sdist] = (folder.glob(f"dist/*{end}") for end in (".whl", ".tar.gz"))

    def install(self, kind, version):
        """The interpreter of an environment with nothing but the package and what it requires."""
        if (kind, version) not in self._installs:
            sources = {"wheel": self.wheel, "sdist": self.sdist, "git": f"git+{self.copy.as_uri()}"}
            environment = self._folder / f"{kind}-{version}"
            self._uv("venv", "--python", _interpreter(version), environment)
            self._uv("pip", "install", "--python", environment, sources[kind])
            self._installs[kind, version] = environment / "bin/python"
        return self._installs[kind, version]

    def _uv(self, *words):
        call(self._uv_program, *words, cwd=self._folder, env=_USERS_ENV)


def _interpreter(version):
    name = f"python{version}"
    # A pyenv shim is on the PATH even for a version that it refuses to run.
    candidates = (*sorted(_PYENV.glob(f"versions/{version}.*/bin/{name}")), shutil.which(name))
    for each in filter(None, candidates):
        if subprocess.run([each, "-V"], env=_USERS_ENV, capture_output=True).returncode == 0:
            return each
    return require(False, f"Python {version} is missing")
