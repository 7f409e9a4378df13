import pytest

from raycluster_sdk.model.secrets import Redactor
from tests.support.clusters import counted, hosts


@pytest.mark.parametrize(
    "text",
    [
        "export OPENAI_KEY={}",
        "HF_TOKEN='{}' make",
        "ray start --redis-password {}",
        "git clone https://{}@example.invalid/x",
        "pip install https://me:{}@example.invalid/x",
        "docker login -u me -p {} example.invalid",
        "curl -u me:{} example.invalid",
        "curl -H 'Authorization: Bearer {}'",
    ],
)
def test_what_is_written_like_a_secret_is_hidden(text):
    hidden = Redactor()(text.format("0123456789abcdefgh"))
    assert "<hidden>" in hidden
    assert "0123" not in hidden


@pytest.mark.parametrize(
    "text",
    [
        "mkdir -p /data/hf/models",
        "export TOKEN=$FROM_HOST",
        "it is false",
        "ssh git@example.invalid",
    ],
)
def test_the_rest_is_shown(text):
    env = {"TOKENIZERS_PARALLELISM": "false", "USE_AUTH": "false", "HF_HOME": "/data/hf/models"}
    assert Redactor.of(hosts(env=env))(text) == text


@pytest.mark.parametrize(
    "option",
    ["-e HF_TOKEN=tiger", "--env=HF_TOKEN=tiger", "-eHF_TOKEN='tiger'", "-e db.user=tiger"],
)
def test_a_secret_variable_of_a_run_option_is_hidden(option):
    docker = {"image": "app:1", "worker_run_options": [option, "-e PET=zebra -e MY_TOKEN=$TOKEN"]}
    redact = Redactor.of(counted(docker=docker, secret_env=["db.user"]))
    assert redact("tiger zebra $TOKEN") == "<hidden> <PET> $TOKEN"
