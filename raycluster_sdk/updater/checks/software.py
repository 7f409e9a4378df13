"""Whether a node has a Ray that can start, join the others, and guard itself with a token."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping

from raycluster_sdk.errors import CommandError
from raycluster_sdk.model.check import Finding
from raycluster_sdk.model.facts import RayInstall
from raycluster_sdk.model.record import Versions
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.model.state import Node
from raycluster_sdk.model.steps import Step
from raycluster_sdk.providers.protocol import Provider
from raycluster_sdk.updater.checks.asking import Unchecked, ask, unchecked
from raycluster_sdk.updater.decide.token import missing_token

_WITHOUT_EXTRAS = "Ray is installed without ray[default]"


def runs_commands_first(node: Node, steps: Collection[Step]) -> bool:
    """Whether the user's commands may still install Ray, pick another, or open the firewall."""
    settings = node.spec.settings
    coming = (step for step in (Step.INITIALIZE, Step.SETUP) if step in steps)
    return bool(settings.start_commands) or any(map(settings.commands, coming))


async def check_ray(
    provider: Provider, node: Node, steps: Collection[Step], *, in_image: bool = False
) -> list[Finding]:
    """`steps` come before the node's start. What they may yet mend is no problem."""
    settings = node.spec.settings
    try:
        install = await ask(node, provider.driver(node).ray_install(in_image=in_image))
    except Unchecked as error:
        if not isinstance(error.cause, CommandError):
            return [unchecked(node.name, "ray", error)]
        # Setup and start commands run after `activate`, so they cannot mend it.
        prepares = Step.INITIALIZE in steps and settings.initialization_commands
        excused = bool(prepares or (Step.FILES in steps and settings.file_mounts))
        return [_problem(node.name, "ray", f"{error}\nMend `activate`", excused)]
    excused = runs_commands_first(node, steps)
    if not install.found:
        excused |= Step.FILES in steps and _mounts_may_matter(node, install.path)
        return [_problem(node.name, "ray", _missing_ray(node, install), excused)]
    found = Finding(node.name, True, "ray", "Ray is installed")
    if install.lacks and _wants_dashboard(node):
        excused |= Step.FILES in steps and _mounts_may_matter(node, "")
        found = _problem(node.name, "ray", _missing_extras(node, install), excused)
    return [found, *check_token(node.spec, install.version, excused=excused)]


def check_token(spec: NodeSpec, ray: str | None, *, excused: bool = False) -> list[Finding]:
    """The head decides whether the cluster asks for a token."""
    problem = missing_token(spec.settings, ray) if spec.is_head else ""
    return [_problem(spec.name, "token", problem, excused)] if problem else []


def stops_start(node: Node, finding: Finding) -> bool:
    """A worker can run tasks without `ray[default]`."""
    return not finding.ok and (node.spec.is_head or _WITHOUT_EXTRAS not in finding.message)


def compare_versions(
    specs: Mapping[str, NodeSpec], found: Mapping[str, Versions], *, unsure: Collection[str] = ()
) -> list[Finding]:
    """Each node against the first one. The user's commands may yet change the `unsure` ones."""
    findings, model = [], next(iter(found), "")
    for name, own in found.items():
        wanted, message = found[model], f"Ray {own.ray}, Python {own.python}"
        ok = _can_join(specs[name], own, wanted)
        if not ok:
            ok = name in unsure or model in unsure
            advice = "The config's own commands must" if ok else "Install the same ones, to"
            message += f", but {model} has Ray {wanted.ray}, Python {wanted.python}."
            message += f" {advice} make them alike"
        findings.append(Finding(name, ok, "versions", message))
    return findings


def _problem(name: str, subject: str, message: str, excused: bool) -> Finding:
    excuse = ". The config's own commands may yet see to it" * excused
    return Finding(name, excused, subject, message + excuse)


def _can_join(spec: NodeSpec, own: Versions, heads: Versions) -> bool:
    """Ray compares on the node that joins, so it is that node's variable that counts."""
    level = spec.settings.env.get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL")
    parts = 2 if level == "minor" else 3
    return own.ray == heads.ray and own.python.split(".")[:parts] == heads.python.split(".")[:parts]


def _missing_ray(node: Node, install: RayInstall) -> str:
    image = node.spec.settings.image
    return (
        f"Ray is not installed{f' in {image}' if image else ''}: no `ray` command is on the PATH"
        f" ({install.path}). Install it with `pip install 'ray[default]'`, by hand or in"
        " setup_commands, set `activate` to enter the environment that has it, or add `python_env`"
    )


def _missing_extras(node: Node, install: RayInstall) -> str:
    loss = (
        "the dashboard and the jobs API cannot start"
        if node.spec.is_head
        else "this node can run tasks, but no job's driver, and reports no logs or metrics"
    )
    return (
        f"{_WITHOUT_EXTRAS} (it lacks {', '.join(install.lacks)}), so {loss}."
        " Run `pip install 'ray[default]'`, by hand or in setup_commands"
    )


def _wants_dashboard(node: Node) -> bool:
    params = node.spec.config.ray.head_start_params
    given = [value for key, value in params.items() if "include-dashboard" in key.replace("_", "-")]
    return not any(str(value).lower() in ("false", "0", "no") for value in given)


def _mounts_may_matter(node: Node, path: str) -> bool:
    """Whether files that are yet to be sent may hold Ray, or change where it is looked for."""
    settings = node.spec.settings
    for target in settings.file_mounts:
        absolute = posixpath.normpath(posixpath.join(node.state.home, target.removeprefix("~/")))
        related = (
            each.startswith(absolute) or absolute.startswith(each) for each in path.split(":")
        )
        hidden = "/." in absolute or absolute.startswith("/etc")
        if settings.activate or hidden or any(related):
            return True
    return False
