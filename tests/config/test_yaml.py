import codecs
import traceback

import pytest
import yaml

from raycluster_sdk.config import document, limits
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigWarning
from tests.config.samples import FAKE, FULL, load, load_text, refusal

LOCAL = "provider:\n  head_ip: a\n"


@pytest.fixture(autouse=True, params=["installed", "pure"])
def parser(request, monkeypatch):
    if request.param == "pure":
        monkeypatch.setattr(document, "_LOADER", yaml.SafeLoader)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"---\n{text}---\n",
        lambda text: f"%YAML 1.1\n---\n{text}...\n",
    ],
)
def test_ways_of_saving_give_the_same_config(tmp_path, save):
    assert load_text(tmp_path, save(FULL)) == load_text(tmp_path, FULL)


@pytest.mark.parametrize("comment", [b"# caf\xe9\n", b"# \x81\xff\n", b"env: {} # \xe9\n"])
def test_a_stray_byte_in_a_comment_changes_no_value(tmp_path, comment):
    text = f"{FAKE}cluster_name: zürich\n".encode() + comment
    assert load_text(tmp_path, text).cluster_name == "zürich"


def test_the_replacement_character_can_be_written_and_read(tmp_path):
    config = load(env={"A": "a\ufffd", "B": "\ufffd\nb\n"})
    assert load_text(tmp_path, config.to_yaml().encode() + b"# \xe9") == config


@pytest.mark.parametrize(
    "first", ["", "~", "[]", "{}", "''", "{B: [x], A: yes}", "{'A': true, B: ['x']}"]
)
def test_a_duplicate_key_that_loses_nothing_loads(tmp_path, first):
    text = f"{FAKE}docker:\n  image: x\n  engine_options: {first}\n"
    with pytest.warns(ConfigWarning, match="line 4 and line 5"):
        config = load_text(tmp_path, text + "  engine_options: {A: true, B: [x]}")
    assert config.docker.engine_options == {"A": True, "B": ("x",)}


def test_slips_are_listed_with_the_other_problems(tmp_path):
    text = f"{FAKE}env: {{A: a, A: b}}\nmin_workers: x\nactivate: a\nactivate:\n"
    assert [each.line for each in refusal(load_text, tmp_path, text).problems] == [2, 3, 5]


@pytest.mark.parametrize("name", ["a→©", "Ünï😀éééééÜnï\u200bÜnïüÜnïЖ", "═══", "Ã©"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_that_is_no_prose_is_read_exactly(tmp_path, name, encoding):
    for before in ("", f"# {name}\n" * 500, "# coding: cp1252\n"):
        text = f"{before}{FAKE}cluster_name: {name}\n"
        assert load_text(tmp_path, text.encode(encoding)).cluster_name == name


def test_a_later_anchor_takes_over_a_name(tmp_path):
    text = f"{FAKE}setup_commands: [&a one, *a, &a two, *a]"
    assert load_text(tmp_path, text).setup_commands == ("one", "one", "two", "two")


def test_several_merge_keys_all_count(tmp_path):
    text = f"{FAKE}env:\n  <<: {{A: a, B: a}}\n  <<: {{B: b}}\n"
    assert load_text(tmp_path, text).env == {"A": "a", "B": "b"}


def test_merges_of_merges_do_not_multiply(tmp_path):
    rows = [f"  g{n + 1}: &g{n + 1} {{<<: [*g{n}, *g{n}]}}" for n in range(60)]
    text = "\n".join([f"{FAKE}worker_groups:", "  g0: &g0 {max_workers: 3}", *rows])
    assert load_text(tmp_path, text).worker_groups["g60"].max_workers == 3


def test_anchors_and_merge_keys(tmp_path):
    text = """\
worker_groups:
  a: &a {min_workers: 1, max_workers: 5, setup_commands: &setup [ls]}
  b: &b {max_workers: 6}
  c: {min_workers: 2, <<: [*b, *a]}
setup_commands: *setup
"""
    config = load_text(tmp_path, FAKE + text)
    merged = config.worker_groups["c"]
    assert (merged.min_workers, merged.max_workers) == (2, 6)
    assert merged.setup_commands == config.setup_commands == ("ls",)


@pytest.mark.parametrize(
    "text", ["3.10", "22:22", "0755", "0x1F", "1_000", "no", "1e9", ".inf", "2024-13-45", "="]
)
def test_text_stays_text(tmp_path, text):
    config = load_text(tmp_path, f"{FAKE}cluster_name: {text}\nenv:\n  ON: {text}\n")
    assert (config.cluster_name, config.env) == (text, {"ON": text})
    assert type(config.cluster_name) is str


def test_untyped_values_are_numbers_only_where_that_loses_nothing(tmp_path):
    params = "{a: 3.10, b: 0755, c: 2.5, d: 1_000, e: no, f: '1'}"
    config = load_text(tmp_path, f"{FAKE}ray: {{head_start_params: {params}}}")
    assert list(config.ray.head_start_params.values()) == ["3.10", "0755", 2.5, 1000, False, "1"]


def test_a_tilde_is_a_path_as_a_key(tmp_path):
    assert list(load_text(tmp_path, f"{FAKE}file_mounts: {{~: .}}").file_mounts) == ["~"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", None, "empty"),
        ("# nothing\n---\n", None, "empty"),
        ("- a\n", 1, "got a list"),
        ("provider:\n\ttype: fake\n", 2, "tabs"),
        ("provider:\n  head_ip: {{ head }}\n", 2, "placeholder"),
        ("provider:\n  head_ip: {head}\n", 2, "placeholder"),
        ("provider:\n  head_ip: ${HEAD}\n", 2, "placeholder"),
        ("provider:\n  head_ip: <head ip>\n", 2, "placeholder"),
        ("provider:\n  head_ip: a\n  worker_ips: [${A}]\n", 3, "placeholder"),
        (FAKE + "{% if gpu %}\n", 2, "placeholder"),
        (FAKE + "min_workers: $COUNT\n", 2, "placeholder"),
        (FAKE + "min_workers: 010\n", 2, "leading zero"),
        (FAKE + "auth: {ssh_port: 22:22}\n", 2, "colon"),
        (FAKE + "min_workers:\u00a01\nmax_workers: 1\n", 2, "no-break space"),
        (FAKE + "activate: a\x07\n", 2, "control character"),
        (FAKE + "activate: ! grep x\n", 2, "quote"),
        (FAKE + "activate: !!python/name:os.system\n", 2, "tags"),
        (FAKE + "rsync_exclude: [*pyc]\n", 2, "quote text that starts with *"),
        (FAKE + "env: &a {A: *a}\n", 2, "inside its own"),
        (FAKE + "---\n" + FAKE, 2, "second YAML document"),
        (FAKE + "---\napiVersion: ray.io/v1\nkind: RayCluster\n", 1, "KubeRay"),
        (FAKE + "env: " + "[" * 5000, 2, "levels deep"),
        (FAKE.encode() + b"cluster_name: z\xfcrich\n", 2, "save the file as UTF-8"),
        (FAKE.encode() + b"activate: |\n  a\n  \xfc\n  b", 4, "save the file as UTF-8"),
        (FAKE.encode() + b"file_mounts:\n  /\xfc: .", 3, "save the file as UTF-8"),
        (LOCAL + "  worker_ips: [b]\n  worker_ips: [c]\n", 4, "line 3 and line 4"),
        (LOCAL + "  worker_ips: [b]\n  worker_ips: []\n", 4, "would be lost"),
        (LOCAL + "  worker_ips: [b]\n  worker_ip: [c]\n", 4, "did you mean 'worker_ips'"),
        (LOCAL + "  hosts: [b]\n", 3, "type: pool"),
        (LOCAL + "  cluster_name: prod\n", 3, "at the top level"),
        (LOCAL + "  max_workers: 0\n", 3, "at the top level"),
        (LOCAL + "  ssh_port: 2222\n", 3, "under auth"),
        (LOCAL + "  use_internal_ip: true\n", 3, "did you mean 'use_internal_ips'"),
        (
            LOCAL + "  worker_ips: [b, {host: b, group: g}]\nworker_groups: {g: }",
            3,
            "another group",
        ),
        (FAKE + "env:\n  A: a\n  cluster_name: prod\n", 4, "called default"),
        (FAKE + "cluster_name: train-${USER}\n", 2, "placeholder"),
        (FAKE + "cluster_name: $NAME\n", 2, "placeholder"),
        (FAKE + "cluster_name:\n", 2, "has no value"),
        ("a", 1, "got text"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_the_cause_is_named(tmp_path, text, line, words):
    (problem,) = refusal(load_text, tmp_path, text).problems
    assert words in problem.message
    assert problem.line == line


@pytest.mark.parametrize(
    "text",
    [
        "auth: {ssh_password: [hunter2]}",
        "auth: {ssh_password:hunter2}",
        "auth: {ssh_password: a,hunter2}",
        "auth: {ssh_pasword: hunter2}",
        "file_mounts: {/a: {files: {b: {text: a,hunter2, secret: true}}}}",
        "auth: {jump_host: 'me:hunter2@a'}",
        "auth:\n  ssh_password: *hunter2",
        "auth:\n  ssh_password: !hunter2",
        "auth:\n  ssh_password: !hunter2!x y",
        "auth:\n  ssh_password: 'hunter2",
        "auth:\n  ssh_password: hunter2: x",
        "auth:\n  ssh_password: {hunter2}",
        "auth:\n  ssh_password: @hunter2",
        "auth: ssh_password hunter2",
        "env: [A=hunter2]",
        "env: {A=hunter2}",
        "env: {A: b,hunter2}",
        "env: {1A: hunter2}",
        "env:\n  A: {hunter2: [a}",
        "env:\n  A: {hunter2: a, hunter2: b}",
        "env:\n  A: {hunter2: *a}",
    ],
)
def test_no_error_shows_a_secret(tmp_path, text):
    error = refusal(load_text, tmp_path, FAKE + text)
    assert "hunter2" not in "".join(traceback.format_exception(error))


def test_unreadable_paths(tmp_path):
    assert "No such file" in str(refusal(ClusterConfig.from_yaml, tmp_path / "absent.yaml"))
    assert "directory" in str(refusal(ClusterConfig.from_yaml, tmp_path))
    assert "not YAML text" in str(refusal(ClusterConfig.from_yaml, FULL))
    assert "from_dict" in str(refusal(ClusterConfig.from_yaml, {}))


def test_a_large_file_is_refused(tmp_path):
    assert "2 MiB" in str(refusal(load_text, tmp_path, FAKE + "#" * limits.MAX_BYTES))


@pytest.mark.parametrize("seed", ["x", "x" * 100_000], ids=["values", "characters"])
def test_alias_expansion_is_refused(tmp_path, seed):
    rows = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(20)]
    text = "\n".join([f"a0: &a0 {seed}", *rows])
    assert "aliases are expanded" in str(refusal(load_text, tmp_path, text))


def test_a_dict_that_contains_itself_is_refused():
    loop = {}
    loop["a"] = loop
    assert "contains itself" in str(refusal(load, env=loop))
    docker = {"engine_options": loop}
    assert "contains itself" in str(refusal(ClusterConfig, provider={}, docker=docker))
