"""What a RayJob says about its job."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

import attrs

from raycluster_sdk.config import scalars
from raycluster_sdk.config.document import parse_all
from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.limits import check_size
from raycluster_sdk.config.run_options.words import split_words
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.kuberay.cluster import Translation
from raycluster_sdk.kuberay.commands import in_shell
from raycluster_sdk.kuberay.environment import SHELL_NAME, Environment, Pod
from raycluster_sdk.kuberay.fields import VARIABLE, Field
from raycluster_sdk.kuberay.pod import first_container
from raycluster_sdk.kuberay.role import Role
from raycluster_sdk.kuberay.volumes import read_mounts

_MODES = ("K8sJobMode", "HTTPMode", "SidecarMode", "InteractiveMode")
_RUNTIME_ENV = "RAY_JOB_RUNTIME_ENV"


@attrs.frozen(kw_only=True)
class JobSpec:
    """A job, and what is to be done around it."""

    # For an id of its own at each attempt, where the manifest gives none.
    id_prefix: str
    job_id: str | None
    entrypoint: str = attrs.field(repr=False)
    # Further arguments of `Cluster.submit`.
    arguments: Mapping[str, Any] = attrs.field(repr=False)
    # The cluster runs already, and is not the job's own.
    selects_cluster: bool
    autoscale: bool
    shutdown: bool
    deadline_s: int | None
    retries: int


def read_job(spec: Field, name: str, cluster: Translation, *, selects: bool) -> JobSpec:
    """`cluster` has been read, unless the job `selects` one."""
    mode = spec["submissionMode"].choice(*_MODES) or _MODES[0]
    if mode == "InteractiveMode":
        spec["submissionMode"].fail("has no job to run; use kuberay.load, and submit one yourself")
    if spec["suspend"].boolean():
        spec["suspend"].fail("a suspended job waits for a queue to start it; set it to false")
    shutdown, retries = spec["shutdownAfterJobFinishes"].boolean(), spec["backoffLimit"].integer()
    _check_ending(spec, shutdown=shutdown, selects=selects)
    if selects and (retries or mode == "SidecarMode"):
        spec["backoffLimit" if retries else "submissionMode"].fail(
            "KubeRay refuses this beside clusterSelector"
        )
    job_id = spec["jobId"].text() or None
    if job_id and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:@+=-]{0,119}", job_id):
        spec["jobId"].fail("must be 1 to 120 letters, digits or any of _.:@+=-")
    if (deadline := spec["activeDeadlineSeconds"]) and not deadline.integer():
        deadline.fail("must be more than 0")
    spec.ignore("submitterConfig", "preRunningDeadlineSeconds")
    entrypoint, arguments = _submission(spec, cluster, mode)
    return JobSpec(
        id_prefix=re.sub("[^A-Za-z0-9.]+", "-", name).strip("-.")[:60] or "job",
        job_id=job_id,
        entrypoint=entrypoint,
        arguments=arguments,
        selects_cluster=selects,
        autoscale=cluster.autoscales and not selects,
        shutdown=shutdown and not selects,
        deadline_s=deadline.integer() or None,
        retries=retries,
    )


def _check_ending(spec: Field, *, shutdown: bool, selects: bool) -> None:
    ttl = spec["ttlSecondsAfterFinished"]
    if ttl.integer() and not shutdown:
        ttl.fail("KubeRay refuses this without shutdownAfterJobFinishes")
    elif ttl.integer() and not selects:
        ttl.warn("the cluster is taken down at once, and the job's log is in the result")
    for key in ("deletionStrategy", "deletionPolicy"):
        if spec[key]:
            spec[key].warn("ignored: only shutdownAfterJobFinishes takes the cluster down")


def _submission(spec: Field, cluster: Translation, mode: str) -> tuple[str, dict[str, Any]]:
    template = spec["submitterPodTemplate"]
    pod = Pod(cluster.manifest, cluster.name, "submitter", False, template)
    container = first_container(pod) if template and mode == "K8sJobMode" else None
    env = Environment.of(pod, container) if container else Environment(pod)
    # The job has the head's variables too.
    heads = cluster.roles[0].env.values if cluster.roles else {}
    entrypoint = Environment(pod, heads | env.values).code(spec["entrypoint"]).strip()
    request = _request(spec)
    if container and container["command"]:
        if any(request.values()):
            container["command"].warn(
                "submits the job itself, so the RayJob's runtime environment, metadata and"
                " entrypoint resources are not used"
            )
        return entrypoint or "true", _submitter(cluster, container, env, env.words(container))
    if not entrypoint:
        spec["entrypoint"].fail("this key is required")
    if mode != "HTTPMode" and _names_files(request["runtime_env"]):
        (spec["runtimeEnvYAML"] or spec["runtimeEnv"]).warn(
            "names local files, so `ray job submit` runs on the head and finds them there"
        )
        env.values[_RUNTIME_ENV] = json.dumps(request.pop("runtime_env"))
        words = ["bash", "-c", f"{_ray_job_submit(request)} -- {entrypoint}"]
        return entrypoint, _submitter(cluster, container, env, words)
    if _names_files(request["runtime_env"]):
        spec["submissionMode"].fail(
            "has no submitter whose files the runtime environment could name"
        )
    if mode != "HTTPMode" and not _is_plain(entrypoint):
        spec["entrypoint"].warn(
            "all of it runs as the job. Under KubeRay the submitter's shell expands its variables,"
            " and itself runs what follows &&, ; or a new line"
        )
    if template:
        spec.ignore("submitterPodTemplate")
        for part in filter(None, (template, pod.spec, container)):
            part.accept("*")
    used = {found["braced"] or found["bare"] for found in VARIABLE.finditer(entrypoint)}
    return entrypoint, request | {"env": {k: v for k, v in env.known_now().items() if k in used}}


def _submitter(
    cluster: Translation, container: Field | None, env: Environment, words: list[str]
) -> dict[str, Any]:
    """The submitter runs in the head's container, which gets its mounts."""
    pod = env.pod
    if container is None:
        return {"submitter": shlex.join(words), "env": env.known_now()}
    container.accept("args")
    container.ignore("resources", "securityContext", "imagePullPolicy")
    pod.template.accept("metadata")
    pod.spec.ignore("securityContext", "terminationGracePeriodSeconds")
    pod.spec.accept("restartPolicy")
    if pod.spec["initContainers"]:
        pod.spec["initContainers"].fail(
            "cannot run here; put their work in the submitter's command"
        )
    if odd := [name for name in env.values if not SHELL_NAME.fullmatch(name)]:
        container["env"].fail(f"{odd[0]!r} is not a name that a shell can set")
    head = cluster.roles[0] if cluster.roles else None
    if container["image"].raw() != (head and head.image):
        container["image"].warn("the submitter runs in the head's container, and not in this image")
    own = Role(pod, container, container, env)
    read_mounts(own, 0)
    if head is None:
        if container["volumeMounts"]:
            container["volumeMounts"].fail("cannot be added to the head of a cluster that runs")
    else:
        for path, mount in own.file_mounts.items():
            if head.file_mounts.setdefault(path, mount) != mount:
                container["volumeMounts"].fail(f"the head has another volume at {path}")
        head.run_options += [each for each in own.run_options if each not in head.run_options]
    return {"submitter": in_shell(env.known_later(), container, words), "env": env.known_now()}


def _request(spec: Field) -> dict[str, Any]:
    return {
        "runtime_env": _runtime_env(spec) or None,
        "metadata": {key: x.data() for key, x in spec["metadata"].entries().items()} or None,
        "num_cpus": float(spec["entrypointNumCpus"].quantity()) or None,
        "num_gpus": float(spec["entrypointNumGpus"].quantity()) or None,
        "resources": _resources(spec["entrypointResources"]) or None,
    }


def _ray_job_submit(request: Mapping[str, Any]) -> str:
    """The operator's own submitter. The runtime environment may hold secrets, so it is a pipe."""
    flags = {
        "--metadata-json": request["metadata"],
        "--entrypoint-num-cpus": request["num_cpus"],
        "--entrypoint-num-gpus": request["num_gpus"],
        "--entrypoint-resources": request["resources"],
    }
    given = (f" {flag} {shlex.quote(json.dumps(value))}" for flag, value in flags.items() if value)
    return (
        'ray job submit --address "http://$RAY_DASHBOARD_ADDRESS"'
        ' --submission-id "$RAY_JOB_SUBMISSION_ID"'
        f' --runtime-env <(printf %s "${_RUNTIME_ENV}"){"".join(given)}'
    )


def _runtime_env(spec: Field) -> dict[str, Any]:
    field, encoded = spec["runtimeEnvYAML"], spec["runtimeEnv"]
    if field and encoded:
        encoded.fail("cannot stand beside runtimeEnvYAML; keep one")
    try:
        text = field.raw() or scalars.from_base64(encoded.text()).decode()
    except ValueError:
        encoded.fail("expected JSON in Base64")
        return {}
    return _document(field or encoded, text)


def _document(field: Field, text: str) -> dict[str, Any]:
    """The mapping that a field holds as YAML or JSON text, within the same limits as the file."""

    def plain(value: object, as_text: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: plain(x, as_text or key == "env_vars") for key, x in value.items()}
        if isinstance(value, list):
            return [plain(each, True) for each in value]
        if isinstance(value, str) and re.fullmatch(r"\$\{\w+\}", value):
            name = value[2:-1]
            if name not in field.reading.variables and name != "RAY_RUNTIME_ENV_CREATE_WORKING_DIR":
                field.warn(f"{name} is left to Ray, which takes it from the node's variables")
        return None if value is None else (scalars.text if as_text else scalars.untyped)(value)

    try:
        faults: list[Finding] = []
        documents = [value for _, value in parse_all(text, faults, [])] or [{}]
        if faults:
            raise Invalid(faults)
        check_size(documents)
        if len(documents) > 1 or not isinstance(documents[0], dict):
            raise Invalid("expected one mapping")
        return dict(plain(documents[0]))
    except Invalid as invalid:
        field.fail(invalid.findings[0].message)
        return {}


def _resources(field: Field) -> dict[str, Any]:
    amounts = _document(field, field.data())
    if not all(type(each) in (int, float) and each >= 0 for each in amounts.values()):
        field.fail('expected amounts as JSON, such as {"A": 1}')
    return amounts


def _names_files(runtime_env: Mapping[str, Any] | None) -> bool:
    """Whether Ray's client would read files of the machine that it runs on."""
    env = runtime_env or {}
    modules = env.get("py_modules")
    places = [env.get("working_dir"), *(modules if isinstance(modules, list) else ())]
    for key in ("pip", "uv"):
        value = env.get(key)
        places.append(value.get("packages") if isinstance(value, dict) else value)
    if str(env.get("conda")).endswith((".yaml", ".yml")):
        return True
    return any(isinstance(place, str) and "://" not in place for place in places)


def _is_plain(entrypoint: str) -> bool:
    """Whether it is one command with nothing to expand, which means the same in any shell."""
    try:
        words = split_words([entrypoint])
    except ConfigError:
        return False
    breaks = entrypoint.replace("\\\n", "").count("\n")
    quoted = sum(word.source.replace("\\\n", "").count("\n") for word in words)
    return breaks == quoted and not any(word.expands for word in words)
