import pytest

from raycluster_sdk.config.hosts import local_path, logins, split_target, worker_bounds
from tests.config.samples import FAKE, HOSTS, load, load_text


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpu_1.example", (None, "gpu_1.example", None)),
        ("me@corp@a:2222", ("me@corp", "a", 2222)),
        ("fd00::1", (None, "fd00::1", None)),
        ("me@[fe80::1%eth0]:23", ("me", "fe80::1%eth0", 23)),
    ],
)
def test_split_target(text, parts):
    assert split_target(text) == parts


def test_a_hosts_own_settings_beat_auth():
    workers = ["ops@b:23", {"host": "c", "ssh_private_key": "/c"}, {"host": "c", "ssh_port": 24}]
    config = load(
        provider={**HOSTS, "worker_ips": workers}, auth={"ssh_user": "me", "ssh_private_key": "~/k"}
    )
    assert [(each.name, each.user, each.port, each.key) for each in logins(config)] == [
        ("a", "me", None, "~/k"),
        ("ops@b:23", "ops", 23, "~/k"),
        ("c", "me", None, "/c"),
        ("c:24", "me", 24, "~/k"),
    ]


def test_the_external_address_is_only_for_logging_in():
    provider = {**HOSTS, "external_head_ip": "ops@outside:23"}
    head = logins(load(provider=provider))[0]
    assert (head.name, head.ray_ip) == ("a", "a")
    assert (head.user, head.address, head.port) == ("ops", "outside", 23)
    assert logins(load(provider={**provider, "use_internal_ips": True}))[0].address == "a"


def test_workers_are_reached_through_a_head_that_alone_has_a_way_in():
    def jump(auth, **provider):
        return logins(load(provider={**HOSTS, **provider}, auth=auth))[1].jump_host

    assert jump({}, external_head_ip="ops@[fd00::1]:23") == "ops@[fd00::1]:23"
    assert jump({"ssh_proxy_command": "nc gateway 2201"}) == "a"
    assert jump({"ssh_proxy_command": "nc %h %p"}) is None
    assert jump({"jump_host": "bastion"}, external_head_ip="outside") == "bastion"


def test_only_a_plain_loopback_address_is_run_directly():
    workers = ["127.0.0.3:22", "someone-else@127.0.0.4", "b"]
    config = load(provider={"head_ip": "127.0.0.2", "worker_ips": workers})
    assert [each.direct for each in logins(config)] == [True, False, False, False]


def test_bounds_of_listed_hosts():
    provider = {**HOSTS, "worker_ips": [{"host": "g1", "group": "gpu"}, "b", "c"]}
    config = load(provider=provider, min_workers=1, worker_groups={"gpu": None, "spare": {}})
    assert list(worker_bounds(config).items()) == [
        ("worker", (1, 2)),
        ("gpu", (1, 1)),
        ("spare", (0, 0)),
    ]


def test_bounds_of_counted_nodes():
    groups = {"gpu": {"min_workers": 1, "max_workers": 4}}
    config = load(provider={"type": "fake"}, worker_groups=groups)
    assert worker_bounds(config) == {"worker": (0, None), "gpu": (1, 4)}
    assert logins(config) == ()


def test_ten_thousand_hosts():
    config = load(provider={**HOSTS, "worker_ips": [{"host": f"n{n}"} for n in range(10_000)]})
    assert len({login.name for login in logins(config)}) == 10_001
    assert worker_bounds(config) == {"worker": (10_000, 10_000)}


def test_a_relative_path_falls_back_to_the_files_folder(tmp_path, monkeypatch):
    for folder in ("here/both", "file/both", "file/only"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    config = load_text(tmp_path / "file", FAKE)
    assert local_path(config, "both") == tmp_path / "here/both"
    assert local_path(config, "only") == tmp_path / "file/only"
    assert local_path(config, "neither") == tmp_path / "here/neither"
