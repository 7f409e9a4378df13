import pytest

from raycluster_sdk import FakeProvider, compat


@pytest.fixture
def fake(monkeypatch):
    """One model for all calls, as real hosts are."""
    fake = FakeProvider()
    monkeypatch.setattr("raycluster_sdk.cluster.cluster.provider_for", lambda config: fake)
    return fake


@pytest.fixture
def config(fake):
    provider = {"type": "fake", "head_ip": "192.0.2.1", "worker_ips": ["192.0.2.2", "192.0.2.3"]}
    return {"cluster_name": "demo", "provider": provider}


@pytest.fixture
def running(config):
    compat.create_or_update_cluster(config)
    return config
