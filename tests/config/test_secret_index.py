"""Narrowing down the secrets changes nothing that is hidden."""

import json
import random
import shlex
from urllib.parse import quote

from raycluster_sdk.config.redaction import SecretIndex, redact


def test_the_suspects_hide_as_much_as_all_secrets():
    chance = random.Random(0)
    secrets = [
        "".join(chance.choices("abcXYZ019 '/é", k=chance.choice([6, 9]))) for _ in range(900)
    ]
    secrets += ["!@#$%^", "k" * 80 + " tail"]
    index = SecretIndex(secrets)
    for secret in secrets[-20:]:
        for text in (secret, shlex.quote(secret), quote(secret), json.dumps(secret) + " " * 500):
            assert redact(text, index.suspects(text)) == redact(text, index.secrets)
            assert secret not in redact(text, index.suspects(text))


def test_few_of_many_are_suspected():
    index = SecretIndex(f"same prefix number{n}x" for n in range(1000))
    assert index.suspects("A=same prefix number17x") == ["same prefix number17x"]
