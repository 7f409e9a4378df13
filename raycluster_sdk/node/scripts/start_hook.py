"""What a head's `ray start` calls first, whatever wraps it. It runs in the node's Python.

It gives single parts of Ray variables of their own, and leaves none for jobs to inherit.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


def prepare(params: Any, head: bool) -> None:
    # Only here is it certain which Ray the user's own commands have chosen.
    version = sys.modules["ray"].__version__
    is_old = [int(number) for number in version.split(".")[:2]] < [2, 52]
    if is_old and os.environ.get("RAY_AUTH_MODE", "").lower() == "token":
        sys.exit(
            f"Ray {version} has no token authentication, so it was not started. Install Ray 2.52"
            " or later or, on a network that you trust, write `auth_mode: disabled` in the config."
        )

    # With the launcher's `--autoscaling-config`, Ray's monitor would log in to our workers, or die
    # and leave `ray status` empty.
    params.autoscaling_config = None
    folder = os.path.dirname(__file__)
    rest = [each for each in os.environ.pop("PYTHONPATH", "").split(":") if each != folder]
    if any(rest):
        os.environ["PYTHONPATH"] = ":".join(rest)

    # The client proxy forks beside gRPC's threads, whose fork handlers now and then kill the child.
    fork_support = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "0")
    _start_with("start_ray_client_server", GRPC_ENABLE_FORK_SUPPORT=fork_support)

    # See bootstrap_file.sh. The file is missing where the home cannot be written to.
    name, home = "ray_bootstrap_config.yaml", os.path.expanduser("~")
    if os.path.exists(f"{folder}/../quiet") and not os.path.exists(f"{home}/{name}"):
        with open(f"{folder}/{name}", "w") as file:
            file.write("{}\n")
        if os.path.isdir(f"{home}/.ray") and not os.path.lexists(f"{folder}/.ray"):
            os.symlink(f"{home}/.ray", f"{folder}/.ray")
        _start_with("start_api_server", HOME=folder, PYTHONUSERBASE=_user_base())

    del os.environ["RAY_START_HOOK"]
    if users := os.environ.pop("RAYCLUSTER_USERS_START_HOOK", ""):
        os.environ["RAY_START_HOOK"] = users
        module, _, function = users.rpartition(".")
        getattr(importlib.import_module(module), function)(params, head)


def _user_base() -> str:
    """Where `pip install --user` has put Ray, if it has."""
    return os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")


def _start_with(starter: str, **variables: str) -> None:
    """Have one of Ray's functions start its process with these variables."""
    services = importlib.import_module("ray._private.services")
    if (start := getattr(services, starter, None)) is None:
        return

    def start_with_variables(*args: Any, **kwargs: Any) -> Any:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            return start(*args, **kwargs)
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)

    setattr(services, starter, start_with_variables)
