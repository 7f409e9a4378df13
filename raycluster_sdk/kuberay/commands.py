"""A container's command, its hooks and its init containers."""

from __future__ import annotations

import re
import shlex
from importlib import resources

from raycluster_sdk.kuberay.environment import (
    SHELL_NAME,
    Environment,
    as_code,
    as_word,
    exports,
)
from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.role import Role

OVERWRITE = "ray.io/overwrite-container-cmd"
# An export runs several hooks as the arguments of this.
EACH_HOOK = ["/bin/bash", "-c", 'for hook; do bash -c "$hook" || exit; done', "hooks"]
_GENERATED = "KUBERAY_GEN_RAY_START_CMD"
_SHELL = re.compile(r"(?:/usr)?(?:/bin/)?(?:ba)?sh")
_RAY_STOP = re.compile(
    r"((?:^|[;&|({\n]|\b(?:then|else|do|exec) ) *)(?:[\w./~-]{0,200}/)?ray +stop"
    r"(?: +(?:(?:-g|--grace-period)[ =]\w+|-[\w=-]+))*(?![\w-])"
)
_WAITS_FOR_HEAD = re.compile(r"\bnslookup\b|\bray health-check\b")
_USE_HOOKS = "For work around Ray's start, use lifecycle hooks, or the config's hooks"


def read_command(role: Role, *, overwrite: bool) -> None:
    """Set the start command, unless the generated one will do."""
    container = role.container
    at = container["command"] or container["args"] or container
    words = role.env.words(container)
    text = as_code(" ".join(words)).strip()
    flags = " ".join(filter(None, (role.flags[name] for name in sorted(role.flags))))
    blocking = shlex.quote(f" {flags} --block" if flags else " --block")
    generated = f'export {_GENERATED}="$RAY_START_COMMAND"{blocking}\n'
    start = f'eval "$RAY_START_COMMAND" {shlex.quote(flags)}'
    if overwrite or "ray start" in text:
        if not text:
            at.fail(f"with {OVERWRITE}, the container needs a command that starts Ray")
        why = f"because of {OVERWRITE}" if overwrite else "since it holds the text 'ray start'"
        at.warn(f"runs as written {why}, and has to start Ray itself. {_USE_HOOKS}")
        if "0.0.0.0" in text and role.pod.is_head and not role.pod.manifest.on_one_engine:
            at.warn("names 0.0.0.0; a dashboard there is open to the whole network of its host")
        role.start_commands = [generated + _as_main_process(words)]
    elif text:
        at.warn(
            "does not hold the text 'ray start', so it is joined with spaces and runs first, in the"
            f" shell that then starts Ray. If it never ends, Ray never starts. {_USE_HOOKS}"
        )
        before = generated if role.pod.manifest.names(_GENERATED) else ""
        role.start_commands = [f"{before}{text} && ulimit -n 65536; {start}"]
    elif role.flags.keys() - role.params.keys():
        role.start_commands = [start]


def _as_main_process(words: list[str]) -> str:
    """A container's command never ends, whereas a start command has to once Ray runs.

    The script waits for a raylet, and then long enough to see whether the command fails.
    """
    script = resources.files(__package__).joinpath("scripts/main_process.sh").read_text()
    # A shell has what it starts with & ignore these signals, and Ray cancels tasks with one.
    launch = f"(trap - INT QUIT; exec {' '.join(map(as_word, words))}) & main=$!\n"
    return launch + re.sub(r"(?m)^#.*\n", "", script).strip()


def read_hooks(role: Role) -> None:
    lifecycle = role.container["lifecycle"]
    for key, name in (("postStart", "post_start"), ("preStop", "pre_stop")):
        handler = lifecycle[key]
        if command := handler["exec"]["command"]:
            hooks = _as_hooks([role.env.code(word) for word in command.items()])
            role.hooks[name] = [kept for hook in hooks if (kept := _without_stop(hook, command))]
        elif handler["sleep"]:
            role.hooks[name] = [f"sleep {handler['sleep']['seconds'].integer()}"]
        elif handler:
            handler.accept("*")
            handler.fail(
                "only an exec or a sleep hook can be run here; call the address in an exec"
            )


def _as_hooks(words: list[str]) -> list[str]:
    if words[: len(EACH_HOOK)] == EACH_HOOK:
        return words[len(EACH_HOOK) :]
    if len(words) == 3 and _SHELL.fullmatch(words[0]) and words[1] in ("-c", "-lc"):
        return words[2:]
    return [shlex.join(words)]


def _without_stop(hook: str, at: Field) -> str:
    """`ray stop` ends every Ray that it can see. The library ends just this node's."""
    rest, count = _RAY_STOP.subn(r"\1true", hook.strip())
    if count:
        at.warn("`ray stop` is left out: the library stops this node's Ray, and no other")
    return hook if not count else "" if rest == "true" else rest


def read_init_containers(role: Role) -> None:
    """One that sees what Ray's container sees can run there, as a setup command."""
    for container in role.pod.spec["initContainers"].items():
        container.accept("*")
        words = [each.raw() for key in ("command", "args") for each in container[key].items()]
        if not container["volumeMounts"] and _WAITS_FOR_HEAD.search(" ".join(words)):
            container.warn("left out: it waits for the head, as the library does itself")
        elif obstacle := _obstacle(role, container):
            container.fail(
                f"this init container cannot run here, since {obstacle}. Do its work beforehand"
                " and remove it, or let it use the image, user and mounts of Ray's container"
            )
        else:
            role.setup_commands.append(_as_setup(role, container))
            container.warn("runs in Ray's own container, as a setup command")


def _obstacle(role: Role, container: Field) -> str | None:
    def mounts(of: Field) -> list[list[object]]:
        keys = ("name", "mountPath", "subPath", "subPathExpr")
        return [[each.child(key).value for key in keys] for each in of["volumeMounts"].items()]

    if container["restartPolicy"].text() == "Always":
        return "it is a sidecar"
    if container["image"].text() != role.image:
        return "it has another image, and a node is one container"
    theirs, rays = mounts(container), mounts(role.container)
    pairs = zip(rays, role.container["volumeMounts"].items(), strict=True)
    writable = [place for place, mount in pairs if not mount["readOnly"].boolean()]
    for place, mount in zip(theirs, container["volumeMounts"].items(), strict=True):
        mount.accept("*")
        if place not in (rays if mount["readOnly"].boolean() else writable):
            return "it has a mount that Ray's container lacks, or may only read"
    if container["securityContext"].value not in (None, role.container["securityContext"].value):
        return "it has another securityContext"
    return None if container["command"] else "it has no command"


def _as_setup(role: Role, container: Field) -> str:
    env = Environment.of(role.pod, container)
    own = {name: text for name, text in env.values.items() if role.env.values.get(name) != text}
    if unfit := [name for name in own if name in env.secret or not SHELL_NAME.fullmatch(name)]:
        container.fail(f"give {unfit[0]} to Ray's container too, since it cannot go in a command")
    env.values = role.env.values | env.values
    env.secret |= role.env.secret
    return in_shell(own, container, env.words(container))


def in_shell(variables: dict[str, str], container: Field, words: list[str]) -> str:
    """A container's command as shell code, with its variables and working directory."""
    steps = [exports(variables)] if variables else []
    if folder := container["workingDir"].data():
        steps.append(f"cd {shlex.quote(folder)}")
    return " && ".join([*steps, " ".join(map(as_word, words))])
