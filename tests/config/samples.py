"""Configs that the tests of this folder share."""

import pytest

from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import ConfigError

HOSTS = {"type": "local", "head_ip": "a", "worker_ips": ["b", "c"]}
FAKE = "provider: {type: fake}\n"

FULL = """\
cluster_name: équipe 1
provider:
  type: local
  head_ip: {host: head, ray_ip: 192.0.2.1}
  worker_ips:
    - ops@b:2222
    - {host: c, ssh_user: me, ssh_port: 23, ssh_private_key: ~/k, group: gpu}
  external_head_ip: outside
  use_internal_ips: true
auth:
  ssh_user: me
  ssh_password: hunter2
  host_key_policy: off
  connect_timeout_s: 2.5
auth_mode: disabled
min_workers: 0
max_workers: 1
docker:
  image: "example/ray:1"
  run_options: [--shm-size, 2g]
  engine_options: {HostConfig: {Dns: [192.0.2.53], Init: true}}
activate: source ~/venv/bin/activate
env: {PYTHON: 3.10, KEY: hunter2}
file_mounts:
  ~/données: ./données
  ~/src: {source: ./src, on_change: restart}
setup_commands:
  - echo "héllo"
  - |
    cd ~/src
    make
ray:
  port: auto
  head_start_params: {num_cpus: 0, system-config: {a: [1, 2.5]}}
worker_groups:
  gpu: {image: "example/gpu:1", resources: {A100: 1}, labels: {example.com/zone: b}}
hooks: {on_ready: [true]}
update: {batch_size: 2, rollback: true}
"""


def load(**keys):
    return ClusterConfig.from_dict({"provider": HOSTS, **keys})


def load_text(folder, text):
    path = folder / "cluster.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ClusterConfig.from_yaml(path)


def refusal(call, *args, **keys):
    with pytest.raises(ConfigError) as caught:
        call(*args, **keys)
    return caught.value
