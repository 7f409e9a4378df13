"""What each field of a RayCluster becomes."""

import base64
import subprocess
import sys

import pytest

from raycluster_sdk import ClusterConfig, ConfigError, Host, ProviderConfig, kuberay
from raycluster_sdk.config.hosts import initial_counts, shared_hosts, worker_bounds
from raycluster_sdk.config.mounts import content_of
from raycluster_sdk.config.run_options.translation import portable_body
from raycluster_sdk.model.secrets import Redactor
from tests.files.helpers import write
from tests.kuberay.manifests import (
    PLAIN,
    from_field,
    from_secret,
    group,
    held,
    mounting,
    ray_cluster,
    ray_job,
    role,
    settings,
)

HOSTS = {"type": "fake", "head_ip": "h", "worker_ips": ["a", "b"]}


def engine_sees(config, node="head"):
    body, others = portable_body(settings(config, node).run_options)
    assert not others
    return {**body.pop("HostConfig", {}), **body}


def files(mount):
    return {name: (content_of(file), file.mode) for name, file in mount.files.items()}


def shell(code, **env):
    done = subprocess.run(["bash", "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_plain_manifest_gives_a_plain_config(load):
    config = load(ray_cluster(groups=[group(image="example/gpu:1")]))
    assert not load.warnings
    assert config.to_dict() == {
        "cluster_name": "demo",
        "provider": {"type": "docker"},
        "max_workers": 0,
        "docker": {"image": "example/ray:1", "pull_before_run": False},
        "worker_groups": {"small": {"image": "example/gpu:1", "min_workers": 1, "max_workers": 1}},
    }
    assert load(ray_cluster(role(image="example/ray"))).docker.pull_before_run


def test_one_never_keeps_the_whole_cluster_from_pulling(load):
    config = load(ray_cluster(role(image="example/ray"), [group(imagePullPolicy="Never")]))
    assert (config.docker.image_source, config.docker.pull_before_run) == ("engine", False)
    assert "another container's Never holds here too" in str(load.warnings)
    assert load(kuberay.export(config)).docker == config.docker


def test_one_error_lists_all_that_is_missing(load, tmp_path):
    problems = load.refusal(PLAIN).problems
    assert [(each.line, each.message.partition("; pass ")[2]) for each in problems] == [
        (10, "variables={'REGISTRY': ...}"),
        (12, "secrets={'keys': {'a': ..., 'b': ...}}"),
        (14, "variables={'BUCKET': ...}"),
        (20, "volumes={'shared': ...}"),
        (21, "volumes={'scripts': ...}"),
    ]
    config = load(
        PLAIN,
        variables={"REGISTRY": "example", "BUCKET": "a: [b"},
        secrets={"keys": {"a": "1", "b": b"2"}},
        volumes={"shared": tmp_path, "scripts": {"run.sh": "true"}},
    )
    assert config.docker.image == "example/ray:1"
    assert config.env == {"A": "1", "B": "2", "C": "a: [b", "D": "/opt:$PATH"}
    assert engine_sees(config) == {"Binds": [f"{tmp_path}:/data"]}
    assert files(config.file_mounts["/code"]) == {"run.sh": (b"true", "755")}
    assert load.warnings.endswith("ignored, as only Kubernetes uses them: nodeSelector")


def test_choosing_among_documents(load):
    two = (ray_cluster(name="one"), held("Service", "s"), ray_cluster(name="two"))
    assert "name= with one of 'one', 'two'" in str(load.refusal(*two))
    assert load(*two, name="two").cluster_name == "two"
    assert "kind Service" in load.warnings
    assert load({"kind": "List", "items": two[:1]}, name="mine").cluster_name == "mine"
    assert load(ray_job()).cluster_name == "demo-job"
    assert "load_job" in load.warnings
    with pytest.raises(ConfigError, match=r"kuberay\.load"):
        ClusterConfig.from_yaml(load.path)
    assert "from_yaml" in str(load.refusal("provider: {type: fake}"))


@pytest.mark.parametrize(
    ("section", "bounds", "first"),
    [
        ({"replicas": 3, "minReplicas": 1, "maxReplicas": 5}, (1, 5), 3),
        ({"replicas": 9, "minReplicas": 1, "maxReplicas": 5}, (1, 5), 5),
        ({"replicas": None, "minReplicas": 2, "maxReplicas": None}, (2, None), 2),
        ({"replicas": 2, "maxReplicas": 3, "numOfHosts": 4}, (4, 12), 8),
        ({"suspend": True}, (0, 0), 0),
    ],
)
@pytest.mark.parametrize("name", ["small", "worker"])
def test_counts(name, section, bounds, first, load):
    config = load(ray_cluster(groups=[group(name, section)]))
    assert (worker_bounds(config)[name], initial_counts(config)[name]) == (bounds, first)


def test_groups_go_to_their_hosts(load):
    one = ray_cluster(groups=[group(section={"replicas": 2, "maxReplicas": 9})])
    assert initial_counts(load(one, provider=HOSTS)) == {"worker": 0, "small": 2}
    assert HOSTS["worker_ips"] == ["a", "b"]
    two = ray_cluster(groups=[group("cpu"), group("gpu")])
    assert "no host has this group" in str(load.refusal(two, provider=HOSTS))
    marked = [Host("a", group="gpu"), Host("b", group="cpu")]
    config = load(two, provider=ProviderConfig(head_ip="h", worker_ips=marked))
    assert load(two, provider={"head_ip": "h", "worker_ips": marked}) == config
    assert [settings(config, host).group for host in "ab"] == ["gpu", "cpu"]


def test_groups_go_to_their_hosts_in_a_pool(load):
    pool = {"type": "pool", "hosts": [{"host": "a", "group": "gpu"}, "b", "c"]}
    config = load(ray_cluster(groups=[group("cpu"), group("gpu")]), provider=pool)
    names = {x: [host.name for host in shared_hosts(config, x)] for x in ("cpu", "gpu")}
    assert names == {"cpu": ["b", "c"], "gpu": ["a"]}
    selecting = ray_job(clusterSelector={"ray.io/cluster": "demo"})
    assert load.job(selecting, provider=pool).config.provider == config.provider


def test_a_dashboard_is_not_opened_on_hosts(load):
    manifest = ray_cluster(role(params={"dashboard-host": "0.0.0.0", "port": "7000"}))
    config = load(manifest, provider={"head_ip": "h"})
    assert (config.ray.dashboard_host, config.ray.port) == (None, 7000)
    assert "stays on loopback" in load.warnings


def test_params_are_shell_text_and_limits_fill_the_gaps(load):
    params = {
        "resources": '"{\\"A\\": 1}"',
        "num-cpus": "$CORES",
        "block": "true",
        "no-redirect-output": "True",
        "log-color": "false",
        "temp-dir": "'/my tmp'",
    }
    limits = {"cpu": "500m", "memory": "1Gi", "nvidia.com/gpu": 2, "google.com/tpu": "4"}
    head = role(params=params, env=[{"name": "CORES", "value": "3"}], resources={"limits": limits})
    worker = group(
        section={"resources": {"B": "2"}, "labels": {"zone": "a"}},
        resources={"requests": {"cpu": "1500m", "memory": "1G"}},
    )
    config = load(ray_cluster(head, [worker]))
    assert settings(config).start_params == {
        "num-cpus": 3,
        "no-redirect-output": True,
        "log-color": "false",
        "temp-dir": "/my tmp",
        "memory": 2**30,
        "num-gpus": 2,
    }
    assert config.head.resources == {"A": 1, "TPU": 4}
    seen = engine_sees(config)
    assert (seen["CpuQuota"], seen["Memory"], seen["ShmSize"]) == (50_000, 2**30, 2**30)
    assert seen["DeviceRequests"][0]["Count"] == 2
    small = settings(config, "small-0")
    assert (small.start_params, small.resources) == ({"num-cpus": 2}, {"B": 2})
    assert (small.labels, engine_sees(config, "small-0")) == ({"zone": "a"}, {"ShmSize": 10**9})


def test_variables(load):
    env = [
        from_secret("PASS", "keys", "word"),
        from_field("IP", "status.podIP"),
        from_field("NS", "metadata.namespace"),
        {"name": "URL", "value": "db://$(PASS)@$(IP)/it's"},
        {"name": "COPY", "value": "$(PASS) $$(PASS) $(LATER)"},
        {"name": "LATER", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        {"name": "a.b", "value": "c d"},
    ]
    sources = [
        {"configMapRef": {"name": "map"}, "prefix": "X_"},
        {"secretRef": {"name": "absent", "optional": True}},
    ]
    config = load(
        ray_cluster(role(env=env, envFrom=sources, resources={"limits": {"cpu": 2}}), [group()]),
        held("Secret", "keys", data={"word": base64.b64encode(b"tiger").decode()}),
        held("ConfigMap", "map", data={"A": "1"}),
    )
    head, worker = settings(config), settings(config, "small-0")
    assert head.env == {
        "X_A": "1",
        "PASS": "tiger",
        "NS": "default",
        "COPY": "tiger $(PASS) $(LATER)",
        "LATER": "2",
        "RAY_NODE_TYPE_NAME": "headgroup",
    }
    assert config.secret_env == ("COPY", "PASS", "URL")
    assert "tiger" not in config.activate
    code = f'{config.activate}; echo "$URL"'
    assert shell(code, **head.env, RAY_NODE_IP="192.0.2.1") == "db://tiger@192.0.2.1/it's\n"
    assert shell(code, **worker.env) == "\n"
    assert engine_sees(config)["Env"] == ["a.b=c d"]


def test_a_command_comes_first_in_the_shell_that_starts_ray(load):
    worker = group(command=["export"], args=["A=$(B)"], env=[{"name": "B", "value": "b"}])
    late = group("late", params={"num-cpus": "`echo 3`", "temp-dir": "'a b'"})
    config = load(ray_cluster(groups=[worker, late, group("plain")]))
    assert "runs first" in load.warnings
    assert "hooks" in load.warnings
    (command,) = settings(config, "small-0").start_commands
    assert shell(command, RAY_START_COMMAND="echo $A") == "b\n"
    (command,) = settings(config, "late-0").start_commands
    assert shell(command, RAY_START_COMMAND="printf %s,") == "--num-cpus=3,--temp-dir=a b,"
    assert not settings(config, "plain-0").start_commands


@pytest.mark.parametrize(
    ("annotations", "code", "reason"),
    [
        ({"ray.io/overwrite-container-cmd": "true"}, "", "overwrite-container-cmd"),
        (None, ": ray start; ", "the text 'ray start'"),
    ],
)
def test_a_command_that_runs_as_written(annotations, code, reason, load):
    code += 'echo "$KUBERAY_GEN_RAY_START_CMD"; exit 7'
    head = role(params={"num-cpus": "0"}, command=["bash", "-c"], args=[code])
    (command,) = load(ray_cluster(head, annotations=annotations)).head_start_ray_commands
    assert reason in load.warnings
    said = shell(f"({command}); echo $?", RAY_START_COMMAND="generated")
    assert said == "generated --num-cpus=0 --block\n7\n"


@pytest.mark.parametrize(
    ("command", "hooks"),
    [
        (["/bin/sh", "-c", "ray stop"], ()),
        (["ray", "stop", "--force"], ()),
        (["bash", "-lc", "flush && /opt/bin/ray stop -g 5; sync"], ("flush && true; sync",)),
        (["echo", "a b"], ("echo 'a b'",)),
    ],
)
def test_hooks_stay_with_their_role_and_stop_no_ray(command, hooks, load):
    lifecycle = {"preStop": {"exec": {"command": command}}, "postStart": {"sleep": {"seconds": 1}}}
    config = load(ray_cluster(groups=[group(lifecycle=lifecycle, pod={"hostPID": True})]))
    worker, head = settings(config, "small-0"), settings(config)
    assert (worker.pre_stop, worker.post_start, worker.run_options) == (hooks, ("sleep 1",), ())
    assert head.pre_stop == head.post_start == ()


def test_users_and_privileges(load):
    own = {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]}}
    pod = {"securityContext": {"runAsUser": 5, "runAsGroup": 6, "fsGroup": 7}}
    ports = [{"containerPort": 8000, "hostPort": 9000}, {"containerPort": 6379}]
    seen = engine_sees(load(ray_cluster(role(pod, securityContext=own, ports=ports))))
    assert (seen["User"], seen["GroupAdd"], seen["CapDrop"]) == ("0:6", ["7"], ["ALL"])
    assert {"CAP_IPC_LOCK", "CAP_CHOWN"} <= {*seen["CapAdd"]}
    assert seen["PortBindings"] == {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "9000"}]}


@pytest.mark.parametrize(
    ("source", "mount", "expected"),
    [
        ({"hostPath": {"path": "/a b"}}, {"readOnly": True}, {"Binds": ["/a b:/in:ro"]}),
        ({"hostPath": {"path": "/$(id)"}}, {"subPath": "x"}, {"Binds": ["/$(id)/x:/in"]}),
        (
            {"hostPath": {"path": "/a,b", "type": "Directory"}},
            {},
            {"Mounts": [{"Type": "bind", "Source": "/a,b", "Target": "/in"}]},
        ),
        ({"emptyDir": {"medium": "Memory"}}, {}, {"Tmpfs": {"/in": "exec,mode=1777"}}),
        (
            {"persistentVolumeClaim": {"claimName": "named"}},
            {},
            {"Mounts": [{"Type": "volume", "Source": "my-volume", "Target": "/in"}]},
        ),
    ],
)
def test_volumes_of_the_engine(source, mount, expected, load):
    manifest = ray_cluster(role(**mounting("/in", source, mount)))
    assert engine_sees(load(manifest, volumes={"named": "my-volume"})) == expected


def test_config_maps_and_secrets_become_files(load, tmp_path):
    def mounts(source, mount=None, **arguments):
        code = held("ConfigMap", "c", data={"a": "${A}x", "b": "2"}, binaryData={"z": "AP8="})
        manifest = ray_cluster(role(**mounting("/in", source, mount)))
        return load(manifest, code, **arguments).file_mounts

    whole, items = {"name": "c"}, {"name": "c", "items": [{"key": "b", "path": "d/e", "mode": 256}]}
    assert files(mounts({"configMap": whole})["/in"]) == {
        "a": (b"${A}x", "644"),
        "b": (b"2", "644"),
        "z": (b"\0\xff", "644"),
    }
    assert files(mounts({"configMap": items})["/in"]) == {"d/e": (b"2", "400")}
    assert files(mounts({"configMap": items}, {"subPath": "d"})["/in"]) == {"e": (b"2", "400")}
    assert files(mounts({"configMap": whole}, {"subPath": "b"})["/in"]) == {".": (b"2", "644")}
    both = {"projected": {"sources": [{"configMap": items}, {"secret": {"name": "s"}}]}}
    projected = mounts(both, secrets={"s": {"k": "v"}})["/in"].files
    assert {name: file.secret for name, file in projected.items()} == {"d/e": False, "k": True}
    assert mounts({"emptyDir": {}})["/in"].files == {}
    local = {"volumes": {"c": tmp_path}}
    assert mounts({"configMap": whole}, **local)["/in"].source == str(tmp_path)
    assert mounts({"configMap": items}, **local)["/in/d/e"].source == str(tmp_path / "b")


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("part", ["a", "b"])
def test_a_sub_path_is_in_one_source_of_a_projected_volume(load, tmp_path, part, is_local):
    given = {name: {name: "text"} for name in "ab"}
    if is_local:
        given = {name: write(tmp_path / name, keys) for name, keys in given.items()}
    source = {"projected": {"sources": [{"configMap": {"name": name}} for name in given]}}
    manifest = ray_cluster(role(**mounting("/in", source, {"subPath": part})))
    mount = load(manifest, volumes=given).file_mounts["/in"]
    if is_local:
        assert mount.source == str(tmp_path / part / part)
    else:
        assert files(mount) == {".": (b"text", "644")}


def test_a_command_takes_a_variable_whose_name_no_shell_would(load):
    head = role(env=[{"name": "a.b", "value": "seen"}], command=["echo", "$(a.b)"])
    assert "echo seen" in load(ray_cluster(head)).head_start_ray_commands[0]


def test_a_secret_stays_one_under_a_name_that_no_shell_would_take(load):
    head = role(env=[from_secret("a.b", "s", "k")])
    config = load(ray_cluster(head), secrets={"s": {"k": "tiger"}})
    assert engine_sees(config)["Env"] == ["a.b=tiger"]
    assert Redactor.of(config)("it said tiger") == "it said <hidden>"


@pytest.mark.parametrize("use", [{"command": ["echo", "$(a.b)"]}, {"params": {"x": "$(a.b)"}}])
def test_a_secret_is_never_pasted_into_a_command(load, use):
    head = role(env=[from_secret("a.b", "s", "k")], **use)
    error = load.refusal(ray_cluster(head), secrets={"s": {"k": "tiger"}})
    assert "a name that a shell can set" in str(error)


async def test_a_secret_is_on_no_disk_and_in_no_plan_and_another_process_agrees(
    load, running, connect, home
):
    keys = mounting("/in", {"secret": {"secretName": "s"}}, env=[from_secret("USER", "s", "k")])
    manifest = ray_cluster(role(**keys, command=["echo", "$(USER)"]), [group()])
    config = load(manifest, provider="fake", secrets={"s": {"k": "tiger"}})
    cluster = await running(config)
    code = (
        "import sys; from raycluster_sdk import kuberay; secrets = {'s': {'k': 'tiger'}}\n"
        "print(kuberay.load(sys.argv[1], provider='fake', secrets=secrets).to_yaml())"
    )
    other = subprocess.run([sys.executable, "-c", code, load.path], capture_output=True, check=True)
    (copy := load.path.with_name("copy.yaml")).write_bytes(other.stdout)
    assert not await connect(ClusterConfig.from_yaml(copy)).plan()
    newer = load(manifest, provider="fake", secrets={"s": {"k": "zebra"}})
    plan = await cluster.plan(newer)
    shown = f"{plan} {plan!r} {plan.to_json()} {newer!r} {load.warnings}"
    assert plan
    assert "tiger" not in shown
    assert "zebra" not in shown
    assert list(home.iterdir()) == []
    mounted = ray_cluster(role(**mounting("/in", {"secret": {"secretName": "s"}})))
    for each in (manifest, mounted):
        assert "tiger" not in str(load.refusal(each, secrets={"s": "tiger"}))


def test_cluster_options(load):
    redis = {"redisAddress": "db:6379", "redisPassword": from_secret("", "s", "auth_token")}
    del redis["redisPassword"]["name"]
    manifest = ray_cluster(
        groups=[group()],
        authOptions={"mode": "token", "secretName": "s"},
        gcsFaultToleranceOptions=redis,
        enableInTreeAutoscaling=True,
        autoscalerOptions={"idleTimeoutSeconds": 30, "upscalingMode": "Conservative"},
    )
    config = load(manifest, secrets={"s": {"auth_token": "a b"}})
    head = settings(config)
    assert (head.auth_token, head.uses_redis) == ("a b", True)
    assert head.start_params == {"redis-password": "a b"}
    assert (config.idle_timeout_minutes, config.upscaling_speed) == (0.5, 1)
    assert "cluster.autoscale()" in load.warnings
    assert load(ray_cluster(gcsFaultToleranceOptions={"backend": "rocksdb"})).ray.persist_head


@pytest.mark.parametrize("provider", ["docker", {"head_ip": "h"}])
def test_a_cluster_has_a_token_unless_the_manifest_says_not(load, provider):
    for spec in ({}, {"authOptions": {}}, {"rayVersion": "2.46.0"}):
        assert load(ray_cluster(**spec), provider=provider).auth_mode == "token"
    assert load.job(ray_job(), provider=provider).config.auth_mode == "token"
    unguarded = ray_cluster(authOptions={"mode": "disabled"})
    assert load(unguarded, provider=provider).auth_mode == "disabled"


def test_amd_gpus_are_passed_as_devices(load):
    config = load(ray_cluster(groups=[group(resources={"limits": {"amd.com/gpu": 2}})]))
    worker = settings(config, "small-0")
    assert worker.run_options == ("--device /dev/kfd", "--device /dev/dri")
    assert worker.start_params == {"num-gpus": 2}
    assert (settings(config).run_options, load.warnings) == ((), "")


def test_init_containers(load):
    wait = {"image": "busybox", "command": ["sh", "-c", "until nslookup $RAY_IP; do :; done"]}
    own = {"image": "example/ray:1", "command": ["echo", "$(A) b"]}
    own["env"] = [{"name": "A", "value": "a"}]
    config = load(ray_cluster(groups=[group(pod={"initContainers": [wait, own]})]))
    assert [shell(each) for each in settings(config, "small-0").setup_commands] == ["a b\n"]
    assert "waits for the head" in load.warnings


def test_the_translation_is_loaded_on_use():
    code = "import sys, raycluster_sdk.blocking; print({'yaml', 'cattrs'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    with pytest.raises(ConfigError, match="cannot read the file"):
        kuberay.load("absent.yaml")
