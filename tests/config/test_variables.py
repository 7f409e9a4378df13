"""Values of `env`: from the caller, mistaken for references, and never shown."""

import json
import pickle
import re

import attrs
import pytest

from raycluster_sdk import (
    Cluster,
    ClusterConfig,
    ConfigError,
    FromEnv,
    Plan,
    StalePlanError,
    kuberay,
)
from raycluster_sdk.errors import ConfigWarning
from raycluster_sdk.model.record import Item, decode, encode
from raycluster_sdk.model.secrets import Redactor
from raycluster_sdk.updater.decide.resolve import Layout
from tests.config.samples import FAKE, load, load_text, refusal
from tests.support.clusters import changed, counted, hosts, kinds, reasons
from tests.support.drivers import model_of

WEAK = "tr0ub4dor"
PASSED = {"PGPW": {"from_env": "MINE"}}


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    monkeypatch.setenv("MINE", WEAK)


def test_a_reference_is_read_in_every_env_and_never_written(tmp_path):
    own = {"head": {"env": {"H": FromEnv("MINE")}}, "worker_groups": {"g": {"env": PASSED}}}
    config = counted(env={"ALL": FromEnv("MINE")}, docker={"image": "a"}, **own)
    assert Layout(config).spec("head").settings.env == {"ALL": WEAK, "H": WEAK}
    assert Layout(config).spec("g-0").settings.env == {"ALL": WEAK, "PGPW": WEAK}
    with pytest.warns(ConfigWarning, match=r"-env \(ALL, H, PGPW\)"):
        exported = kuberay.export_yaml(config)
    assert WEAK not in f"{config.to_yaml()}{config!r}{pickle.dumps(config)}{exported}"
    assert config.to_dict()["worker_groups"]["g"]["env"] == PASSED
    assert load_text(tmp_path, config.to_yaml()) == pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN}", "{from_env: RAY_AUTH_TOKEN}"),
        ("A: '${B:-none}'", "{from_env: B}"),
        ("BUCKET: $BUCKET", "from_env"),
        ("HF_TOKEN: $MY_TOKEN", "from_env"),
        ("API_KEY: ${{ secrets.KEY }}", "from_env"),
        ("RAY_AUTH_TOKEN: $(cat ~/token)", "from_env"),
        ("RAY_AUTH_TOKEN: <your token>", "from_env"),
        ("PATH: /opt/bin:$PATH", "activate"),
    ],
)
def test_a_value_that_waits_for_substitution_is_refused_unless_it_is_meant(tmp_path, entry, words):
    (problem,) = refusal(load_text, tmp_path, f"{FAKE}env:\n  {entry}\n").problems
    assert (problem.line, words in problem.message, "{text: " in problem.message) == (3, True, True)
    name, text = entry.replace("'", "").split(": ")
    assert words in str(refusal(attrs.evolve, load(), head={"env": {name: text}}))
    meant = attrs.evolve(counted(env={name: {"text": text}}), cluster_name="other")
    assert Layout(meant).spec("head").settings.env == {name: text}
    assert load_text(tmp_path, meant.to_yaml()) == meant
    pickled = ClusterConfig.__new__(ClusterConfig)
    pickled.__setstate__({**meant.__getstate__(), "env": {name: text}})
    assert attrs.evolve(pickled) == meant


@pytest.mark.parametrize("value", [{"from_env": "$A"}, {"from_env": None}, {"fromEnv": "A"}])
def test_a_bad_reference_is_refused(value):
    assert refusal(load, env={"A": value}).problems[0].path == "env.A"


async def test_the_value_counts_as_if_it_were_written(running, monkeypatch):
    cluster = await running(hosts(env={"PGPW": WEAK}))
    assert not await cluster.plan(hosts(env=PASSED))
    monkeypatch.setenv("MINE", "another")
    assert set(kinds(await cluster.plan(hosts(env=PASSED))).values()) == {"restart"}


async def test_only_a_change_that_needs_a_missing_value_fails(running, fake, monkeypatch):
    config = counted(1, env={**PASSED, "RAY_AUTH_TOKEN": FromEnv("MINE"), "Z": "z"})
    await running(config)
    monkeypatch.delenv("MINE")
    async with Cluster(ClusterConfig.from_dict(config.to_dict()), provider=fake) as cluster:
        assert not (await cluster.up()).plan
        assert await cluster.auth_token() == WEAK
        for change in ({"min_workers": 2}, {"activate": "true"}):
            with pytest.raises(ConfigError, match=r"env\.PGPW: .* MINE"):
                await cluster.up(changed(config, **change))
        assert not await cluster.plan()
        assert len((await cluster.down()).succeeded) == 2
        with pytest.raises(ConfigError, match="MINE"):
            await cluster.up()


@pytest.mark.parametrize("value", [WEAK, "hunter2", "4711"])
async def test_no_value_is_shown(running, fake, value):
    def using(text):
        docker = {"image": "a", "run_options": [f"-e OTHER={text}"]}
        return counted(1, env={"PGPW": text}, docker=docker, setup_commands=[f"psql -W {text}"])

    cluster = await running(using(value))
    plan = await cluster.plan(using("n3wer"))
    records = [encode(model_of(fake, x).record) for x in ("head", "worker-0")]
    shown = f"{plan}{plan!r}{plan._repr_html_()}{reasons(plan, 'head')}{records}"
    assert not re.search(rf"(?<!\w)({value}|n3wer)(?!\w)", shown + plan.to_json())
    assert "PGPW=<hidden> -> PGPW=<changed>" in str(plan)
    assert "env={'PGPW': '<hidden>'}" in repr(cluster.config)


def test_a_value_in_output_gives_way_to_its_name():
    redact = Redactor.of(load(env={"PGPW": WEAK, "MODE": "train", "HF": "/hf/x", "ON": "true"}))
    said = f"mysql -p{WEAK}; train.py in mode train. /hf/x/a true"
    assert redact(said) == "mysql -p<PGPW>; train.py in mode <MODE>. /hf/x/a true"


async def test_the_values_in_a_record_of_an_earlier_release_are_dropped(running, fake):
    config = counted(0, env={"PGPW": WEAK}, setup_commands=[f"psql -W {WEAK}"])
    cluster = await running(config)
    node = model_of(fake, "head")
    texts = {"env": f"PGPW={WEAK}", "setup_commands": f"psql -W {WEAK}"}
    old = {name: (Item(text, node.record.fields[name][0].digest),) for name, text in texts.items()}
    stored = encode(attrs.evolve(node.record, fields={**node.record.fields, **old}))
    assert decode(stored, "head") == node.record
    assert not await cluster.plan()


@pytest.mark.parametrize("is_up", [False, True])
async def test_saved_plans_share_no_digest_and_notice_another_value(fake, monkeypatch, is_up):
    async with Cluster(counted(1), provider=fake) as cluster:
        if is_up:
            await cluster.up()
        config = counted(1, env=PASSED)
        saved, again = [(await cluster.plan(config)).to_json() for _ in range(2)]
        digests = [set(json.loads(each)["basis"].values()) for each in (saved, again)]
        assert digests[0].isdisjoint(digests[1])
    async with Cluster(config, provider=fake) as cluster:
        monkeypatch.setenv("MINE", "another")
        with pytest.raises(StalePlanError, match="the config"):
            await cluster.apply(Plan.from_json(saved))
        monkeypatch.setenv("MINE", WEAK)
        assert len((await cluster.apply(Plan.from_json(saved))).succeeded) == 2


async def test_the_callers_token_is_used_only_if_the_config_says_so(running, home, monkeypatch):
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").write_text("of-the-file")
    cluster = await running(counted(1))
    token = await cluster.auth_token()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "of-the-shell")
    other = await running(counted(0, cluster_name="other"))
    assert len({token, await other.auth_token(), "of-the-file", "of-the-shell"}) == 4
    await cluster.up(restart=["head"])
    assert await cluster.auth_token() == token
    await cluster.up(counted(1, env={"RAY_AUTH_TOKEN": FromEnv("RAY_AUTH_TOKEN")}))
    await cluster.scale(2)
    assert await cluster.auth_token() == "of-the-shell"
