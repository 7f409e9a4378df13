import asyncio
import json
import os
import subprocess

import pytest

from raycluster_sdk.config.run_options.flags import FLAGS
from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.errors import CommandTimeoutError, ConfigError
from raycluster_sdk.runners.engine.options import expand_run_options
from raycluster_sdk.runners.process import ProcessRunner
from tests.support.clusters import eventually
from tests.support.containers import docker, unique

LINES = [
    "--gpus all --runtime runc --shm-size=1.5g --ulimit nofile=1024:65536 --ulimit memlock=-1",
    "--gpus '\"device=0,1\"' --ulimit core=1 --ulimit core=2",
    "--gpus 2 --gpus 'driver=nvidia,\"capabilities=compute,utility\",options=a=b'",
    "--gpus device=GPU-1a2b --shm-size 64MiB --entrypoint ''",
    "-v /data:/data:ro -v ~/cache:/cache -v ./src:/src -v /scratch --volume=$PWD:/pwd:rw,z",
    "-v $NAME:/named --volume-driver local --tmpfs /run:rw,size=1g --tmpfs /fast",
    "--mount type=bind,src=$HOME,dst=/h,readonly,bind-propagation=rslave,bind-recursive=disabled",
    "--mount type=tmpfs,target=/t,tmpfs-size=1m,tmpfs-mode=1770 --mount type=bind,src=.,dst=/c",
    "--mount 'dst=/v,ro=false,volume-nocopy,volume-label=a=b,volume-driver=local,"
    'volume-opt=type=tmpfs,volume-opt=device=tmpfs,"volume-opt=o=size=1m,uid=1"\'',
    "-e A=1 -eB='x y' --env=C=\"$SET\" -e SET -e UNSET -e EMPTY= -e D=~/d -e E=$'a\\tb'",
    "-e A=flag --env-file vars --label a=flag --label-file labels -l bare",
    "-u $(id -u):$(id -g) --group-add video --group-add=44 -w /srv --entrypoint 'a b' $EXTRA",
    "-p 80 -p 81:81/udp -p 127.0.0.1::82 -p [::1]:83:83 -p 90-91:92-93 -p 94-96:97 -p 8080:80 -P",
    "--expose 100-102/udp -p published=1,target=2 --net bridge",
    "--network=host --ipc=host --pid host --uts host --userns host --cgroupns private",
    "--network $NAME --network-alias a --net-alias b --ip 10.99.0.5 --ip6 fd00::5",
    "--network name=$NAME,alias=a,ip=10.99.0.6",
    "--add-host a:10.0.0.1 --add-host b=[::1] --add-host c:host-gateway -h n --domainname d.test",
    "--dns 10.0.0.2 --dns-search d.test --dns-opt ndots:2 --sysctl net.core.somaxconn=99",
    "--privileged --init --read-only --restart on-failure:3 --stop-signal INT --stop-timeout 7",
    "--cap-add SYS_PTRACE --cap-drop=NET_RAW --init=false --restart=unless-stopped",
    "--security-opt seccomp=profile.json --security-opt no-new-privileges",
    "--security-opt seccomp=unconfined --security-opt systempaths=unconfined",
    "--device=/dev/{null,zero} --device /dev/full:/dev/f:r --device /dev/tty:rw",
    "--device-cgroup-rule 'c 189:* rwm' --cgroup-parent /ray --pids-limit 99 --oom-score-adj -5",
    "--cpus 1.25 --cpuset-cpus 0 --cpuset-mems 0 -c 512 -m 1g --memory-swap -1 --oom-kill-disable",
    "--cpu-period 50000 --cpu-quota 25000 --memory-reservation 100m --memory-swappiness 10",
    "--blkio-weight 300 --device-read-bps /dev/null:1mb --device-write-bps /dev/null:2kb",
    "--device-read-iops /dev/null:10 --device-write-iops /dev/null:20 --no-healthcheck",
    "--log-driver json-file --log-opt max-size=10m --log-opt max-file=3",
    "--health-cmd 'test -e /a' --health-interval 1m30s --health-timeout 1.5s --health-retries 2 "
    "--health-start-period 500ms",
]


def essentials(value):
    """Without what is empty, which the CLI sends and we leave out, and in a fixed order."""
    if isinstance(value, dict):
        return {
            key: essentials(each) for key, each in value.items() if each or not key[0].isupper()
        }
    if isinstance(value, list):
        return sorted(map(essentials, value), key=lambda each: json.dumps(each, sort_keys=True))
    return value


def settings_of(container):
    config, host = container["Config"], container["HostConfig"]
    # The engine lets the last of two variables win; we send only that one.
    config["Env"] = list({entry.partition("=")[0]: entry for entry in config["Env"]}.values())
    del config["AttachStdout"], config["AttachStderr"]
    if config["Hostname"] == container["Id"][:12]:
        del config["Hostname"]
    host["RestartPolicy"]["Name"] = host["RestartPolicy"]["Name"] or "no"
    networks = container["NetworkSettings"]["Networks"]
    return essentials({"config": config, "host": host, "networks": networks})


@pytest.fixture(scope="module")
def shared_name(docker_socket):
    name = unique()
    docker("volume", "create", name)
    yield name
    docker("volume", "rm", name)


@pytest.mark.parametrize("line", LINES)
async def test_the_container_is_the_one_docker_create_makes(
    engine, docker_socket, small_image, shared_name, home, monkeypatch, line
):
    (home / "vars").write_text("# note\nA=file\n  F='q' x\nSET\nUNSET2\n")
    (home / "labels").write_text("a=file\nb=c=d\n")
    (home / "profile.json").write_text('{\n "defaultAction": "SCMP_ACT_ALLOW"\n}')
    variables = {"SET": "a  b", "NAME": shared_name, "EXTRA": "-m 1g"}
    for name, value in (variables | {"DOCKER_HOST": f"unix://{docker_socket}"}).items():
        monkeypatch.setenv(name, value)
    theirs, ours = unique(), unique()
    try:
        command = ["bash", "-c", f"docker create --name {theirs} {line} {small_image} true"]
        await asyncio.to_thread(subprocess.run, command, cwd=home, check=True)
        body = await expand_run_options(ProcessRunner(), "host", [line])
        body = merge_bodies(body, {"Image": small_image, "Cmd": ["true"], "HostConfig": {}})
        await engine.request("POST", "containers/create", params={"name": ours}, body=body)
        found = [await engine.request("GET", f"containers/{name}/json") for name in (ours, theirs)]
        translated, expected = map(settings_of, found)
        for part in expected:
            assert translated[part] == expected[part]
    finally:
        for name in (ours, theirs):
            await engine.request("DELETE", f"containers/{name}", params={"v": 1}, missing_ok=True)


def test_the_comparison_covers_the_flags():
    short = {"--cpu-shares", "--hostname", "--memory", "--publish", "--publish-all", "--workdir"}
    short |= {"--user", "--dns-option"}
    implied = {"--detach", "--interactive", "--tty", "--rm", "--quiet", "--sig-proxy"}
    implied |= {"--disable-content-trust"}
    used = {word.partition("=")[0] for line in LINES for word in line.split()}
    assert FLAGS.keys() - used - short - implied == {"--storage-opt", "--volumes-from"}


async def test_plain_options_make_no_round_trip():
    body = await expand_run_options(None, "host", ["--shm-size", "1k", "-e 'A=$B'"])
    assert body == {"HostConfig": {"ShmSize": 1024}, "Env": ["A=$B"]}


async def test_variables_are_those_of_a_chatty_interactive_login(home):
    (home / ".profile").write_text("echo welcome; export FIRST=1")
    (home / ".bashrc").write_text("[[ $- = *i* ]] || return\nset -u; cd /; read x; export TOKEN=t!")
    body = await expand_run_options(ProcessRunner(), "host", ["-e TOKEN -e A=$FIRST$NO -w $PWD"])
    assert body == {"Env": ["TOKEN=t!", "A=1"], "WorkingDir": str(home)}


async def test_a_login_that_replaces_bash_still_expands(home):
    (home / ".profile").write_text("exec sh")
    body = await expand_run_options(ProcessRunner(), "host", ["-u $(id -u)"])
    assert body == {"User": str(os.getuid())}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-v $NOT_SET:/data", "-v takes"),
        ("--env-file ~/gone", "gone: no such readable file"),
        ("--shm-size ${NOT_SET:?}", "cannot expand"),
        ("-e A=hunter2${}", "cannot expand"),
        ("-e A=$(echo a hunter2)", "belongs to no flag"),
        ("$(echo --link db)", "--link is not a flag"),
    ],
)
async def test_what_goes_wrong_on_the_host_names_it(home, line, said):
    with pytest.raises(ConfigError, match=f"on gpu1: .*{said}") as caught:
        await expand_run_options(ProcessRunner(), "gpu1", [line])
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("runner", [None, ProcessRunner()])
async def test_a_start_up_file_that_hangs_is_named_and_ended(home, monkeypatch, runner):
    monkeypatch.setattr("raycluster_sdk.runners.engine.login_shell._TIMEOUT_S", 1)
    (home / ".bashrc").write_text("[[ $- == *i* ]] && flock ~/hanging sleep 20\n")
    with pytest.raises(CommandTimeoutError, match=r"(?s)node: expanding the run options.*bashrc"):
        await expand_run_options(runner, "node", ["-v $HOME:/h"])
    lock = ["flock", "-n", home / "hanging", "true"]
    await eventually(lambda: subprocess.run(lock, check=False).returncode == 0, 5)
