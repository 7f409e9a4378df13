import subprocess
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raycluster_sdk.config.run_options.flags import ALIASES, FLAGS
from raycluster_sdk.config.run_options.merge import merge_bodies
from raycluster_sdk.config.run_options.translation import (
    check_run_options,
    describe_run_options,
    reads_host,
    translate,
)
from raycluster_sdk.config.run_options.words import split_words
from raycluster_sdk.errors import ConfigError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)


def body_of(*items, files=None, environ=None):
    words = [word.text for word in split_words(items)]
    return translate(words, files=files or {}, environ=environ or {}, cwd="/home/ray")


@pytest.mark.parametrize(
    "items",
    [["-m 1g"], ["-m", "1g"], ["-m1g"], ["-m=1g"], ["--memory=1g\n"], ["-itdm", "'1g'", "--rm"]],
)
def test_a_flag_and_its_value_may_be_spelled_any_way(items):
    assert check_run_options(items) == []
    assert body_of(*items) == {"HostConfig": {"Memory": 2**30}}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-e 'A=b", "' is never closed"),
        ('-e "A=b', '" is never closed'),
        ("-u $(id -u", "$( is never closed"),
        ("-u ${USER", "${ is never closed"),
        ("-u `id", "` is never closed"),
        ("--init \\", "backslash"),
        ("--init; reboot", "shell operator ;"),
        ("--init >log", "shell operator >"),
        ("--init # why", "unquoted #"),
        ("-e A=\0", "NUL"),
        ("-u " + "$(" * 500, "nest"),
        ("--link db", "--link is not a flag"),
        ("--link=$DB", "docker.engine_options"),
        ("-iZ", "-Z is not a flag"),
        ("--shm-sze 1g", "did you mean --shm-size?"),
        ("--name x", "docker.container_name"),
        ("--pull always", "docker.pull_before_run"),
        ("--init ubuntu", "a word after --init"),
        ("--shm-size", "--shm-size has no value"),
        ("--memory 1024", "at least 6m"),
        ("--shm-size lots", "--shm-size takes a size such as 512m or 8g, not lots"),
        ("--gpus device=0,1", "'\"device=0,1\"'"),
        ("--volume=~/data:/data", "~ is expanded only"),
        ("-v /data:data", "-v takes"),
        ("-p 70000:80", "-p takes"),
        ("-p 1-3:1-2", "-p takes"),
        ("--mount type=bind,src=/a", "--mount takes"),
        ("--mount type=bind,src=/a,dst=/a,tmpfs-size=1g", "--mount takes"),
        ("--ulimit nofile=2:1", "--ulimit takes"),
        ("--privileged=maybe", "--privileged takes"),
    ],
)
def test_each_problem_is_named_once(line, said):
    (problem,) = check_run_options([line])
    assert said in problem


@pytest.mark.parametrize(
    "line",
    [
        "--shm-size $SIZE",
        "--shm-size=${SIZE:-8g}",
        '-u "$(id -u | tr -d ")"):`id -g`"',
        "--cpus $(( $(nproc) - 1 ))",
        "$EXTRA value",
        "-v ~/data:/data",
        "-e DATA=~/data",
        "--device=/dev/nvidia{0,1}",
        "-v ./data:/data",
        "--mount type=bind,src=.,dst=/src",
        "-e TOKEN",
        "--env-file vars",
        "--security-opt seccomp=profile.json",
    ],
)
def test_what_only_the_host_knows_is_left_to_it(line):
    assert check_run_options([line]) == []
    assert reads_host(split_words([line]))


def test_plain_options_need_no_host():
    line = (
        "--gpus all -e 'A=$B' -e C=\\$D -v /a:/a -p [::1]:80:80 --security-opt seccomp=unconfined"
    )
    assert not reads_host(split_words([line]))


@pytest.mark.parametrize(
    "line",
    [
        "-e TOKEN=hunter2",
        "-eTOKEN=hunter2",
        "-ite=TOKEN=hunter2",
        "--env=ANY=hunter2",
        "--env 'ANY=a hunter2'",
        "-e ANY=a hunter2",
        "-e ANY= hunter2",
        "-e =hunter2",
        "-e 'ANY hunter2'",
        "-e ANY=${OTHER:-hunter2}",
        "-e 'ANY=hunter2",
        "--envv ANY=hunter2",
        "--envv=ANY=hunter2",
        "--memory --env=ANY=hunter2",
        "$(echo -e ANY=hunter2)",
        "--log-opt splunk-token=hunter2",
        "--log-opt loki-url=https://me:hunter2@logs/push",
        "--label api_key=hunter2",
        "--health-cmd 'curl -u me:hunter2 localhost'",
        "--mount 'dst=/a,\"volume-opt=o=username=me,password=hunter2\"'",
        "--mount dst=/a,volume-opt=o=password=hunter2,oops",
    ],
)
def test_secrets_are_never_shown(line):
    assert "hunter2" not in describe_run_options([line]) + str(check_run_options([line]))


def test_the_description_is_one_line_that_keeps_the_rest():
    items = ["--gpus", "all\n", "-e A=b -e C", "-v ~/keys:/keys --init=false -l 'a=b \n'"]
    described = "--gpus all -e A=*** -e C -v ~/keys:/keys --init=false -l 'a=b \\n'"
    assert describe_run_options(items) == described


def test_variables_come_from_files_then_flags_then_the_host():
    files = {"vars": "\ufeff# note\r\n  A=file\r\nB= x \nHERE\nABSENT\n"}
    body = body_of("-e A=flag --env-file vars -e UNSET", files=files, environ={"HERE": "host"})
    assert body == {"Env": ["A=flag", "B= x ", "HERE=host", "UNSET"]}


def test_translation_lists_every_problem_without_a_files_content():
    with pytest.raises(ConfigError) as caught:
        body_of("--env-file gone --env-file bad --ip 10.0.0.2", files={"bad": "export A=hunter2"})
    gone, bad, address = (problem.message for problem in caught.value.problems)
    assert "gone: no such readable file" in gone
    assert "NAME=VALUE on each line, not bad" in bad
    assert "need a --network" in address


def test_merging_is_deep_and_leaves_its_inputs_alone():
    first = {"Cmd": ["a"], "Env": ["A=1", "B=1"], "HostConfig": {"CapAdd": ["X"], "ShmSize": 1}}
    second = {"Cmd": ("b",), "Env": ("A=2",), "HostConfig": MappingProxyType({"CapAdd": ("Y",)})}
    assert merge_bodies(first, second, {"HostConfig": {"ShmSize": 2}}) == {
        "Cmd": ["b"],
        "Env": ["A=2", "B=1"],
        "HostConfig": {"CapAdd": ["X", "Y"], "ShmSize": 2},
    }
    assert first["HostConfig"] == {"CapAdd": ["X"], "ShmSize": 1}


PIECES = [
    *"'\"\\$`(){}[]~=:,./-#;* \n\0é٣",
    *("$(", "${", "0", "1", "9" * 20, "1.5", "g", "all", "/udp"),
    *("device=", "type=", "dst=/a", "name=", "seccomp=", "nofile="),
]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8)
options = st.tuples(st.sampled_from([*FLAGS, *ALIASES, ""]), texts)


@seeded
@given(st.lists(options, max_size=6), texts)
def test_any_input_gives_a_body_or_a_config_error(pairs, content):
    words = [word for pair in pairs for word in pair]
    assert all(isinstance(problem, str) for problem in check_run_options(words))
    assert describe_run_options(words).isprintable()
    try:
        body = translate(words, files=dict.fromkeys(words, content), environ={}, cwd="/")
    except ConfigError as error:
        assert error.problems
    else:
        assert all(key[0].isupper() for key in body)


@seeded
@given(st.lists(st.sampled_from([*"ab =:,'\"\\${}[]~!%", "''", '""', "\\\n"]), max_size=10))
def test_words_that_need_no_host_are_those_of_bash(pieces):
    line = "".join(pieces)
    try:
        words = split_words([line])
    except ConfigError:
        return
    if not any(word.expands for word in words):
        printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' . {line}"], text=True)
        assert printed.split("\0")[1:-1] == [word.text for word in words]
