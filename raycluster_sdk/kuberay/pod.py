"""One pod template: Ray's container, and what the pod says about it."""

from __future__ import annotations

from raycluster_sdk.kuberay.commands import OVERWRITE, read_hooks, read_init_containers
from raycluster_sdk.kuberay.environment import SHELL_NAME, Environment, Pod, is_late
from raycluster_sdk.kuberay.fields import Field
from raycluster_sdk.kuberay.params import read_limits, read_params
from raycluster_sdk.kuberay.role import Role
from raycluster_sdk.kuberay.volumes import read_mounts

# The library's own commands run as root in the container, to hand its folders to the user.
NEEDED_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER")


def first_container(pod: Pod) -> Field:
    """The container that counts. A node has no room for another."""
    containers = pod.spec["containers"].required()
    first, *others = containers.items() or [containers.child("0")]
    for other in others:
        other.fail("a sidecar cannot run here, since a node is one container; remove it")
    first.accept("name")
    return first


def read_pod(pod: Pod, section: Field, gcs_port: str) -> Role:
    """All but the start command, which the cluster's options have a part in, and odd variables."""
    container = first_container(pod)
    role = Role(pod, section, container, Environment.of(pod, container))
    role.env.add_operators(gcs_port)
    role.image = container["image"].required().text()
    tag = role.image.rpartition("/")[2].partition(":")[2]
    usual = "Always" if tag in ("", "latest") else "IfNotPresent"
    role.pull_policy = (
        container["imagePullPolicy"].choice("Always", "IfNotPresent", "Never") or usual
    )
    pod.template["metadata"].accept("name", "namespace", "creationTimestamp")
    if list(pod.template["metadata"].child("annotations").entries()) == [OVERWRITE]:
        pod.template["metadata"].accept("annotations")
    pod.spec.ignore("resources")
    read_params(role)
    read_mounts(role, read_limits(role))
    _user(role)
    _privileges(role)
    _network(role)
    if folder := container["workingDir"].data():
        role.option("--workdir", folder)
    read_hooks(role)
    read_init_containers(role)
    return role


def _setting(role: Role, key: str) -> Field:
    """The container's security setting, or else the pod's."""
    own, pods = role.container["securityContext"][key], role.pod.spec["securityContext"][key]
    return own or pods


def _user(role: Role) -> None:
    user, group = _setting(role, "runAsUser"), _setting(role, "runAsGroup")
    context = role.pod.spec["securityContext"]
    groups = [context["fsGroup"], *context["supplementalGroups"].items()]
    if user:
        role.option("--user", ":".join(str(each.integer()) for each in (user, group) if each))
    elif group:
        group.warn("without runAsUser, this is added to the user's groups and is not the first")
        groups.append(group)
    for number in dict.fromkeys(each.integer() for each in groups if each):
        role.option("--group-add", number)


def _privileges(role: Role) -> None:
    context, spec = role.container["securityContext"], role.pod.spec
    if context["privileged"].boolean():
        role.option("--privileged")
    added, dropped = (
        [each.text().upper().removeprefix("CAP_") for each in context["capabilities"][key].items()]
        for key in ("add", "drop")
    )
    if needed := [x for x in NEEDED_CAPABILITIES if {x, "ALL"} & {*dropped} and x not in added]:
        context["capabilities"]["drop"].warn(
            f"root in the container keeps {', '.join(needed)}, which the library needs for files"
        )
    for name in dict.fromkeys((*added, *needed)):
        role.option("--cap-add", name)
    for name in (each for each in dropped if each not in NEEDED_CAPABILITIES):
        role.option("--cap-drop", name)
    if (escalation := context["allowPrivilegeEscalation"]) and not escalation.boolean():
        role.option("--security-opt", "no-new-privileges")
    profile = _setting(role, "seccompProfile")
    profile.accept("localhostProfile")
    if profile["type"].text() == "Unconfined":
        role.option("--security-opt", "seccomp=unconfined")
    elif profile["type"].text() == "Localhost":
        profile.warn("ignored: the engine's default profile is used")
    for sysctl in spec["securityContext"]["sysctls"].items():
        role.option("--sysctl", f"{sysctl['name'].required().text()}={sysctl['value'].text()}")
    if context["readOnlyRootFilesystem"].boolean():
        context["readOnlyRootFilesystem"].warn("ignored: the library writes to /tmp and the home")
    if spec["hostIPC"].boolean():
        role.option("--ipc", "host")
    if spec["hostPID"].boolean():
        spec["hostPID"].warn("ignored, so that a `ray stop` in a node cannot reach another cluster")


def _network(role: Role) -> None:
    spec, on_one_engine = role.pod.spec, role.pod.manifest.on_one_engine
    if spec["hostNetwork"].boolean() and on_one_engine:
        spec["hostNetwork"].warn("ignored: nodes on one engine have a network of their own")
    for alias in spec["hostAliases"].items():
        address = alias["ip"].required().text()
        for name in alias["hostnames"].items():
            role.option("--add-host", f"{name.text()}:{address}")
    for port in role.container["ports"].items():
        port.accept("name")
        inner, outer = port["containerPort"].required().integer(), port["hostPort"].integer()
        protocol = port["protocol"].choice("TCP", "UDP", "SCTP").lower() or "tcp"
        if outer and on_one_engine:
            if role.pod.share_machine:
                port["hostPort"].fail("the group's nodes share one engine, and so this port")
            role.option("-p", f"127.0.0.1:{outer}:{inner}/{protocol}")
            port["hostPort"].warn("is published on the engine's loopback address alone")
        elif outer and outer != inner:
            port["hostPort"].fail(
                "a node has its host's network, so this must be the containerPort"
            )


def pass_odd_variables(role: Role) -> None:
    """A shell cannot set a name such as `a.b`, but passes on one that the container has."""
    for name in [each for each in role.env.values if not SHELL_NAME.fullmatch(each)]:
        value = role.env.values.pop(name)
        if is_late(value):
            role.container["env"].fail(f"{name!r} is set on the node, so it needs a shell's name")
        role.option("-e", f"{name}={value}")
