"""RayServices, read and written."""

import pytest
import yaml

from raycluster_sdk import kuberay
from raycluster_sdk.config.writing import plain
from tests.kuberay.manifests import cluster_spec, group, resource
from tests.support.clusters import counted

SERVE = """\
applications:
- name: api
  import_path: app:main
  route_prefix: /api
  runtime_env: {env_vars: {THREADS: 4, GREETING: "${GREETING}"}}
  deployments: [{name: Model, num_replicas: "${N}", ray_actor_options: {num_cpus: 0.5}}]
"""
VARIABLES = {"N": 2, "GREETING": "a: [b"}


def ray_service(text=SERVE, **spec):
    cluster = cluster_spec(groups=[group()])
    return resource(
        "RayService", "demo", {"serveConfigV2": text, "rayClusterConfig": cluster, **spec}
    )


async def test_a_service_runs(load, connect, fake):
    service = ray_service(serviceUnhealthySecondThreshold=900)
    config = load(service, provider="fake", variables=VARIABLES)
    assert "spec.serviceUnhealthySecondThreshold" in load.warnings
    assert "RayService" not in load.warnings
    assert config.update.strategy == "handover"
    stays = load(ray_service(upgradeStrategy={"type": "None"}), variables=VARIABLES)
    assert load.export(stays)["spec"]["upgradeStrategy"] == {"type": "None"}
    (application,) = config.serve.config["applications"]
    assert application["runtime_env"]["env_vars"] == {"THREADS": "4", "GREETING": "a: [b"}
    cluster = connect(config)
    await cluster.up()
    (shown,) = (await cluster.status()).applications
    assert (shown.name, shown.running, fake.request("/api")) == ("api", 2, {"a": 200})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "serveConfigV2: this key is required"),
        ("[a", "serveConfigV2"),
        ("- a", "expected Serve's config"),
        ("applications: [{name: a}]", "serveConfigV2: applications[0]: needs an import_path"),
    ],
)
def test_a_wrong_serve_config_is_named(load, text, said):
    assert said in str(load.refusal(ray_service(text)))


def test_an_export_loads_as_the_same_service(load):
    config = load(ray_service(), variables=VARIABLES)
    manifest = yaml.safe_load(load.call(kuberay.export_yaml, config))
    assert manifest["kind"] == "RayService"
    again = load(manifest)
    assert again.serve.config["applications"] == config.serve.config["applications"]
    assert (again.worker_groups, again.update) == (config.worker_groups, config.update)


def test_an_export_holds_no_secret(load):
    application = {
        "import_path": "app:main",
        "args": {"model": "meta-llama/Llama-3-8B", "api_key": "hunter2"},
        "runtime_env": {"env_vars": {"HF_TOKEN": "hf_abcd"}, "pip": ["a", "https://u:pw123@x/b"]},
    }
    config = counted(serve={"config": {"applications": [application]}, "port": 9000})
    manifest = load.export(config)
    assert not any(each in f"{manifest}{load.warnings}" for each in ("hunter2", "hf_abcd", "pw123"))
    assert "args.api_key" in load.warnings
    assert "Secret demo-env (HF_TOKEN)" in load.warnings
    again = load(manifest, secrets={"demo-env": {"HF_TOKEN": "hf_abcd"}})
    assert again.env["HF_TOKEN"] == "hf_abcd"
    document = plain(again.serve.config)
    assert document["applications"][0]["args"] == {"model": "meta-llama/Llama-3-8B"}
    (head,) = manifest["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"][
        "containers"
    ]
    assert {"name": "serve", "containerPort": document["http_options"]["port"]} in head["ports"]
