"""What a mistake in a manifest, or in the arguments of a load, leads to."""

import pytest

from tests.kuberay.manifests import (
    PLAIN,
    from_secret,
    group,
    held,
    mounting,
    ray_cluster,
    ray_job,
    role,
)


@pytest.mark.parametrize(
    ("manifest", "key", "words"),
    [
        (ray_cluster(role({"containers": [{"image": "a"}, {}]})), "containers[1]", "sidecar"),
        (ray_cluster(role({"initContainers": [{"image": "a"}]})), "[0]", "another image"),
        (ray_cluster(role(image="a b")), "image", "not an image name"),
        (ray_cluster(role(image=None)), "image", "required"),
        (ray_cluster(role(params={"resources": '{"A": 1}'})), "resources", "second pair"),
        (ray_cluster(role(params={"labels": "a=b"})), "labels", "group's labels"),
        (ray_cluster(role(params={"num-cpus": "1; id"})), "num-cpus", "quote it"),
        (ray_cluster(role(params={"num-gpus": "$GPUS"})), "num-gpus", "variables="),
        (ray_cluster(role(resources={"limits": {"memory": "1GB"}})), "memory", "quantity"),
        (ray_cluster(role(resources={"limits": {"memory": 1024}})), "memory", "write a unit"),
        (ray_cluster(role(resources={"limits": {"cpus": 1}})), "cpus", "unknown resource"),
        (ray_cluster(role(resources={"requests": {"mem": "1Gi"}})), "mem", "unknown resource"),
        (ray_cluster(role(**mounting("/a", {"emptydir": {}}))), "emptydir", "'emptyDir'"),
        (ray_cluster(role(**mounting("/a", {"emptyDir": {"medium": "ram"}}))), "medium", "Memory"),
        (ray_cluster(role(**mounting("/a", {"secret": {"name": "a"}}))), "secretName", "required"),
        (ray_cluster(role(volumeMounts=[{"name": "a", "mountPath": "/a"}])), "name", "no volume"),
        (ray_cluster(role(**mounting("/a", {"nfs": {}}))), "name", "volumes="),
        (ray_cluster(role(**mounting("/a", {}, {"subPath": "../b"}))), "subPath", "inside"),
        (ray_cluster(role(lifecycle={"preStop": {"httpGet": {"port": 1}}})), "preStop", "exec"),
        (ray_cluster(groups=[group(section={"numOfHost": 2})]), "numOfHost", "'numOfHosts'"),
        (ray_cluster(groups=[group(section={"minReplicas": 2})]), "minReplicas", "more than"),
        (ray_cluster(groups=[group(), group()]), "groupName", "another group"),
        (ray_cluster(groups=[group("head")]), "groupName", "names the head"),
        (ray_cluster(groups=[group(section={"labels": {"a": "b c"}})]), "labels", "label's value"),
        (
            ray_cluster(groups=[group(section={"numOfHosts": 2})], enableInTreeAutoscaling=True),
            "numOfHosts",
            "split a replica",
        ),
        (ray_cluster(suspend=True), "suspend", "no nodes"),
        (ray_cluster(authOptions={"enableK8sTokenAuth": True}), "Auth", "needs Kubernetes"),
        (ray_cluster(authOptions={"mode": "token"}, rayVersion="2.9.0"), "mode", "2.52"),
        ({**ray_cluster(), "apiVersion": "ray.io/v2"}, "apiVersion", "ray.io/v1"),
    ],
)
def test_one_mistake_gives_one_problem(manifest, key, words, load):
    (problem,) = load.refusal(manifest).problems
    assert problem.path.endswith(key)
    assert words in problem.message
    assert (problem.file, bool(problem.line)) == (str(load.path), True)


@pytest.mark.parametrize(
    ("kind", "source", "written", "meant"),
    [
        ("ConfigMap", {"configMap": {"name": "a"}}, "Data", "data"),
        ("Secret", {"secret": {"secretName": "a"}}, "stringdata", "stringData"),
    ],
)
def test_a_slip_in_a_mounted_object_loses_no_file_unsaid(kind, source, written, meant, load):
    manifest = ray_cluster(role(**mounting("/in", source)))
    refusal = load.refusal(manifest, held(kind, "a", **{written: {"app.ini": "tiger"}}))
    assert f"{written}: unknown key; did you mean {meant!r}?" in str(refusal)
    load(manifest, held(kind, "a", **{meant: {}, "app.ini": "tiger"}))
    assert "app.ini" in load.warnings
    assert "tiger" not in load.warnings + str(refusal)


def test_a_variable_that_a_secret_cannot_give_names_the_key(load):
    stored = held("Secret", "db", data={"dbword": "password"})
    for key, words in (("dbwrd", "did you mean 'dbword'?"), ("dbword", "'dbword' is not text")):
        manifest = ray_cluster(role(env=[from_secret("A", "db", key)]))
        assert words in str(load.refusal(manifest, stored))


def test_the_limits_apply(load):
    doubling = [{"name": "A", "value": "ab"}] + [{"name": "A", "value": "$(A)$(A)"}] * 40
    assert "8,000,000 characters" in str(load.refusal(ray_cluster(role(env=doubling))))
    aliases = "".join(f"k{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
    assert "200,000 values" in str(load.refusal(f"k0: &a0 x\n{aliases}"))
    assert "32 levels" in str(load.refusal("[" * 100 + "]" * 100))
    assert "32 levels" in str(load.refusal(ray_job(runtimeEnvYAML="[" * 100 + "]" * 100)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": 1},
        {"provider": object()},
        {"provider": {"type": "local"}},
        {"volumes": ["a"]},
        {"secrets": {"a": {"b": None}}},
        {"variables": {"A": "\0"}},
    ],
)
def test_a_bad_argument_is_named(arguments, load):
    assert next(iter(arguments)) in str(load.refusal(ray_cluster(), **arguments))


def test_arguments_that_match_nothing_are_named(load):
    manifest = ray_cluster(role(**mounting("/in", {"secret": {"secretName": "keys"}})))
    load(manifest, secrets={"keys": {"k": "tiger"}})
    assert load.warnings == ""
    stored = held("Secret", "keys", stringData={"k": "v"})
    error = str(load.refusal(manifest, stored, secrets={"kyes": {"k": "tiger"}}))
    assert "'kyes' in secrets= matches nothing that is loaded; did you mean 'keys'?" in error
    load(manifest, stored, volumes={"data": "/mine"})
    assert "'data' in volumes= matches nothing" in load.warnings
    assert "tiger" not in error


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("  workerGroupSpecs: []\n  rayVersion: a\n  rayVersion: b\n", "duplicate key"),
        ("  workerGroupSpecs: []\n  rayVersion: a\n---\n  authOptions: {mode: token}\n", "---"),
        ("  rayVersion: a\n\nworkerGroupSpecs: [{groupName: a}]\n", "indentation"),
    ],
)
def test_a_slip_that_would_drop_a_part_is_an_error(load, more, words):
    text = (
        "apiVersion: ray.io/v1\nkind: RayCluster\nmetadata: {name: demo}\nspec:\n"
        "  headGroupSpec: {template: {spec: {containers: [{image: a}]}}}\n"
    )
    (problem,) = load.refusal(text + more).problems
    assert words in problem.message
    assert problem.line == 8


def test_too_many_replicas_are_lowered_aloud(load):
    load(ray_cluster(groups=[group(section={"replicas": 5, "maxReplicas": 2})]))
    assert "5 is more than maxReplicas, so 2 is used" in load.warnings


def test_a_size_in_thousandths_of_a_byte_is_refused(load):
    for head in (
        role(resources={"limits": {"memory": "512m"}}),
        role(resources={"limits": {"memory": "1Gi"}, "requests": {"memory": "512m"}}),
        role(section={"resources": {"memory": "512m"}}),
        role(**mounting("/dev/shm", {"emptyDir": {"sizeLimit": "512m"}})),
    ):
        assert "did you mean 512Mi?" in str(load.refusal(ray_cluster(head)))
    config = load(ray_cluster(role(resources={"limits": {"memory": "107374182400m"}})))
    assert config.ray.head_start_params["memory"] == 107374183


def test_slips_of_the_pen_are_pointed_at(load):
    unquoted = PLAIN.replace("$BUCKET", "${BUCKET}")
    assert "needs quotes" in str(load.refusal(unquoted))
    (problem,) = load.refusal(PLAIN.replace("RayCluster", "Raycluster")).problems
    assert (problem.line, problem.message) == (2, "unknown kind; did you mean 'RayCluster'?")
