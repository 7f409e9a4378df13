import pytest

from raycluster_sdk import CommandError, ConfigError, NotRunningError, compat

FILES = {"app/main.py": "", "app/data/big": "", "app/lib/data/small": "", "app/lib/x.log": ""}
EVERYTHING = ["data/big", "lib/data/small", "lib/x.log", "main.py"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def copy(config, source, target, down, **keys):
    """Copy one way with the keys in force, and the other way plainly, ending in `out`."""
    if down:
        compat.rsync(config, source="app/", target="app", down=False)
        compat.rsync({**config, **keys}, source=source, target=f"out/{target}", down=True)
    else:
        compat.rsync({**config, **keys}, source=source, target=f"~/in/{target}", down=False)
        compat.rsync(config, source="~/in/", target="out", down=True)


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "keys", "arrived"),
    [
        ("app", "to", {}, [f"to/app/{name}" for name in EVERYTHING]),
        ("app", "to/", {}, [f"to/app/{name}" for name in EVERYTHING]),
        ("app/", "to", {}, [f"to/{name}" for name in EVERYTHING]),
        ("app/.", "to/", {}, [f"to/{name}" for name in EVERYTHING]),
        ("app/main.py", "to", {}, ["to"]),
        ("app/main.py", "to/", {}, ["to/main.py"]),
        ("app/", "", {"rsync_exclude": ["/data", "*.log"]}, ["lib/data/small", "main.py"]),
        ("app", "", {"rsync_exclude": ["/data", "/app/lib"]}, ["app/data/big", "app/main.py"]),
    ],
)
def test_slashes_and_excludes(running, here, down, source, target, keys, arrived):
    copy(running, source, target, down, **keys)
    assert listing(here / "out") == arrived


@pytest.mark.parametrize("down", [False, True])
def test_filter_files(running, here, down):
    (here / "app/lib/.ignore").write_text("data\n.ignore\n")
    copy(running, "app/", "", down, rsync_filter=[".ignore"])
    assert listing(here / "out") == ["data/big", "lib/x.log", "main.py"]


def test_a_download_merges_and_follows_no_link(running, here):
    (here / "out").mkdir()
    (here / "elsewhere").mkdir()
    (here / "out/lib").symlink_to(here / "elsewhere")
    (here / "out/mine").touch()
    (here / "out/main.py").write_text("old")
    copy(running, "app/", "", True)
    assert listing(here / "out") == [*EVERYTHING, "mine"]
    assert (here / "out/main.py").read_text() == ""
    assert listing(here / "elsewhere") == []


def test_failed_downloads_leave_nothing(running, here):
    with pytest.raises(CommandError, match="Wildcards are not expanded"):
        compat.rsync(running, source="~/*.log", target="out", down=True)
    assert [path.name for path in here.iterdir()] == ["app"]
    (here / "out").write_text("mine")
    with pytest.raises(ConfigError, match="Choose another target"):
        copy(running, "app/", "", True)
    assert (here / "out").read_text() == "mine"


def test_mounts_go_to_the_node_with_the_address(running, here):
    mounted = {**running, "file_mounts": {"~/code": "app"}}
    compat.rsync(mounted, source=None, target=None, down=False, ip_address="192.0.2.3")
    compat.rsync(running, source="~/code/", target="out", down=True, ip_address="192.0.2.3")
    assert listing(here / "out") == EVERYTHING
    with pytest.raises(CommandError):
        compat.rsync(running, source="~/code/", target="out", down=True)
    with pytest.raises(NotRunningError, match=r"it has 192.0.2.1, 192.0.2.2"):
        compat.rsync(running, source="app", target="~", down=False, ip_address="192.0.2.9")
