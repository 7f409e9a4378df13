"""A secret is hidden however a program has quoted it."""

import html
import itertools
import json
import os
import shlex
import subprocess
import urllib.parse

import pytest

from raycluster_sdk.model.secrets import Redactor, is_secret
from tests.config.samples import load

SECRETS = [
    *(f"Qx{odd}Zy" for odd in ("'", '"', "\\", " ", "$", "`", "\t", "\x1b", "é", "😀", "\\n")),
    *("Qx%41/&amp;<+>!~Zy", "'Qx'' \"\\é'$Zy\\", "QxЖЖЖ'ЖZy", '{"Qx": ["a\\"", "Zy"]}'),
    json.dumps({f"Qx{n}": "it's Zy" for n in range(100)}),
]
QUOTINGS = [
    shlex.quote,
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
    repr,
    ascii,
    lambda text: repr(text.encode()),
]
FOR_THE_WEB = [urllib.parse.quote, urllib.parse.quote_plus, html.escape]


def traced(script, secret, locale="C"):
    env = {"PATH": os.environ["PATH"], "LC_ALL": locale, "S": secret}
    done = subprocess.run(["bash", "-xc", script], env=env, capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def assert_hidden(text):
    assert "<hidden>" in text
    assert "Qx" not in text and "Zy" not in text, text


@pytest.mark.parametrize("secret", SECRETS, ids=lambda secret: ascii(secret[:20]))
def test_quoted_once_or_twice(secret):
    redact = Redactor([secret])
    for inner, outer in itertools.product([*QUOTINGS, *FOR_THE_WEB], [str, *QUOTINGS]):
        text = redact(f"before {outer(inner(secret))} after")
        assert_hidden(text)
        assert text.startswith("before ") and text.endswith(" after")


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("secret", [*SECRETS, "Qx'one\nZy'two"])
def test_quoted_by_bash(secret, locale):
    script = ': "$S" "a $S b"; export X=$S; printf "%q\\n" "$S"; declare -p S; : "${S@Q}"'
    redact = Redactor.of(load(env={"DB_PASSWORD": secret}))
    assert_hidden("".join(map(redact, traced(script, secret, locale).splitlines())))


@pytest.mark.parametrize("secret", ["Qx'Zy", "Qx Zy", "Qx' \"Zy", "Qx\tZy", "Qx;Zy"])
@pytest.mark.parametrize(
    "script",
    ['export DB_PASSWORD="$S"', ': --password "$S" --token="$S"', ': docker login -p "$S" x'],
)
def test_an_unknown_secret_is_hidden_to_the_end_of_its_word(script, secret):
    assert_hidden(Redactor()(traced(script, secret)))
    assert_hidden(Redactor()(script.replace('"$S"', shlex.quote(secret))))


def test_a_near_miss_is_left_alone():
    secret = json.dumps({f"key{n}": ["é", " "] for n in range(60)}, ensure_ascii=False)
    text = json.dumps(secret[:-3]) + "." * 100
    assert Redactor([secret])(text) == text


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("VER", "1", False),
        ("VER", "x" * 11, False),
        ("REV", "x" * 12, True),
        ("HF_TOKEN", "1", True),
        ("DB_PASS", "/a", True),
        ("USE_AUTH", "False", False),
        ("TOKENIZERS_PARALLELISM", "0", False),
        ("HF_HOME", "/data/hf/models", False),
        ("DATA", "../data/hf/models", False),
    ],
)
def test_which_variables_are_secret(name, value, secret):
    assert is_secret(name, value) is secret


@pytest.mark.parametrize(
    "place", [lambda it: it, lambda it: {"head": it}, lambda it: {"worker_groups": {"a": it}}]
)
def test_a_secret_among_the_settings_of_a_machine(place):
    config = load(provider={"type": "custom"}, **place({"machine": {"API_KEY": "QxZy"}}))
    assert "QxZy" not in repr(config)
    assert_hidden(Redactor.of(config)("refused QxZy"))
