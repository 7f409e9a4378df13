"""What a cluster remembers opens in every later release. Never regenerate the samples."""

from pathlib import Path

import attrs
import pytest

from raycluster_sdk import FormatError, FromEnv
from raycluster_sdk.model.applied import Applied, document_of
from raycluster_sdk.model.environment import NodeEnvironment
from raycluster_sdk.model.history import decode_history
from raycluster_sdk.model.kept_jobs import decode_jobs
from tests.config.samples import FULL, load_text
from tests.support.clusters import hosts
from tests.support.drivers import model_of

FOLDER = Path(__file__).with_name("memory_1")
FILES = {x.relative_to(FOLDER).as_posix(): x.read_bytes() for x in FOLDER.rglob("*") if x.is_file()}


def test_the_config_opens_and_keeps_its_digest():
    applied = Applied.decode(FILES["applied"])
    config = applied.config()
    assert (config.auth.ssh_user, dict(config.env)) == ("ops", {"A": "2", "KEY": FromEnv("MINE")})
    assert applied.sources.by_key["file_mounts.~/app"].path == "/tmp/demo-project/app"
    assert FILES["applied"].startswith(f"{applied.digest}\n".encode())


def test_the_environment_opens():
    environment = NodeEnvironment.decode(FILES["environment"].decode(), {})
    assert (environment.variables, environment.passed) == ({"A": "2"}, ("KEY",))
    assert environment.activate == ". ~/venv/bin/activate"


def test_the_history_opens_though_a_line_is_repeated_or_cut():
    lines = FILES["memory/history.jsonl"]
    first, second = decode_history([lines, lines[:-30], b"\xff\n[]\n"])
    assert (first.user, first.summary[:11], first.ok) == ("ann@laptop", "create h, a", True)
    assert [each.key for each in second.edits] == ["env.A"]


async def test_a_job_opens_with_its_log(fake, running):
    cluster = await running(hosts())
    model_of(fake, "h").lasting.update({k: v for k, v in FILES.items() if k.startswith("memory/")})
    job = await cluster.job("run-1")
    assert ((await job.wait()).exit_code, job.metadata) == (3, {"k": "v"})
    assert await job.logs() == "loss 0.1\n"


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("applied", Applied.decode),
        ("memory/jobs.json", decode_jobs),
        ("memory/history.jsonl", lambda data: decode_history([data])),
    ],
)
def test_a_later_format_is_refused_and_a_damaged_file_is_empty(name, decode):
    with pytest.raises(FormatError, match="format 2"):
        decode(FILES[name].replace(b'"format_version":1', b'"format_version":2'))
    assert not decode(FILES[name][:60])


def test_every_kind_of_value_comes_back(tmp_path):
    odd = hosts(
        cluster_name={"text": "{{ name }}"},
        env={"A": {"text": "${B}"}, "cluster_name": "\ufffd\n"},
        ray={"port_range": "20000-29999", "head_start_params": {"system-config": {"a": 1.5}}},
        file_mounts={"~/x": {"files": {".": {"text": "AA==", "base64": True, "secret": True}}}},
    )
    for config in (load_text(tmp_path, FULL), odd):
        applied = Applied(cluster_id="", generation=0, microseconds=0, document=document_of(config))
        found = Applied.decode(applied.encode()).config()
        assert attrs.evolve(found, auth=config.auth) == config
