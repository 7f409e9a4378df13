"""docs/config.md says what the classes say."""

import re
from pathlib import Path

import attrs
import pytest

from raycluster_sdk.config import limits, model
from raycluster_sdk.config.launcher import CONFIG_VERSION, IGNORED
from raycluster_sdk.config.structure import default_of, keys_of

PAGE = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
HEADINGS = {
    model.ClusterConfig: "Top level",
    model.ProviderConfig: "`provider`",
    model.Host: "A host",
    model.AuthConfig: "`auth`",
    model.DockerConfig: "`docker`",
    model.PythonEnv: "`python_env`",
    model.FileMount: "A mount",
    model.InlineFile: "An inline file",
    model.FromEnv: "A variable from the caller",
    model.RayConfig: "`ray`",
    model.WorkerGroup: "A worker group",
    model.HeadConfig: "`head`",
    model.Hooks: "`hooks`",
    model.UpdateConfig: "`update`",
    model.SuperviseConfig: "`supervise`",
    model.ServeConfig: "`serve`",
}


def shown(default):
    if default is attrs.NOTHING:
        return "required"
    is_plain = isinstance(default, str | int | float) and default != ""
    return f"`{str(default).lower()}`" if is_plain else ""


@pytest.mark.parametrize(
    "kind", [each for each in vars(model).values() if isinstance(each, type) and attrs.has(each)]
)
def test_every_key_is_listed_with_its_default(kind):
    section = PAGE.split(f"\n### {HEADINGS[kind]}\n")[1].split("\n#")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (\S*) ?\| \S", section, re.MULTILINE))
    expected = {key: shown(default_of(attrs.fields_dict(kind)[key])) for key in keys_of(kind)}
    if kind is model.ClusterConfig:
        expected["config_version"] = shown(CONFIG_VERSION)
    assert listed == expected


def test_ignored_keys_and_limits_are_listed():
    assert [path for path in IGNORED if f"`{'.'.join(path)}`" not in PAGE] == []
    assert re.findall(r"\| (\d[^|]*) \|", PAGE.split("\n## Limits\n")[1]) == [
        f"{limits.MAX_BYTES // 2**20} MiB",
        f"{limits.MAX_DEPTH} levels",
        f"{limits.MAX_VALUES:,}",
        f"{limits.MAX_CHARACTERS:,}",
        f"{limits.MAX_WORKERS:,}",
        f"{limits.MAX_LOCAL_WORKERS:,}",
        f"{limits.MAX_ARGUMENT - 1:,} bytes",
        f"{limits.MAX_ENVIRONMENT // 1024:,} KiB",
        f"{limits.MAX_JOINED // 1024} KiB",
        f"{limits.MAX_PATH:,} bytes",
        f"{limits.MAX_DRAIN_S:g}".replace("+", ""),
    ]
