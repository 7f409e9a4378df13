"""From a YAML file or a dict to a ClusterConfig, with every problem reported at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from raycluster_sdk.config.checks import check_cluster
from raycluster_sdk.config.findings import Finding, Invalid, warn
from raycluster_sdk.config.launcher import Translation, refuse_other_formats
from raycluster_sdk.config.limits import check_size
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.config.notices import notices_about
from raycluster_sdk.config.scalars import describe
from raycluster_sdk.config.structure import structure
from raycluster_sdk.config.textfile import read_text
from raycluster_sdk.errors import ConfigError, Problem


def load_dict(data: object) -> ClusterConfig:
    return load_data(data, Finding.problem)


def load_file(path: str | os.PathLike[str]) -> ClusterConfig:
    from raycluster_sdk.config.document import line_of, parse

    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"from_yaml takes a path, got {describe(path)}; see also from_dict")
    name = os.fsdecode(path)
    if "\n" in name and not os.path.exists(name):
        raise ConfigError("from_yaml takes a path, not YAML text; write the text to a file")
    faults: list[Finding] = []
    notices: list[Finding] = []
    try:
        document = parse(read_text(Path(name)), faults, notices)
    except Invalid as invalid:
        raise ConfigError(fault.problem(name) for fault in invalid.findings) from None
    if isinstance(document, dict) and document.get("cluster_name", "") is None:
        # This is what a template leaves of a variable that was not set.
        faults.append(Finding(("cluster_name",), "has no value; give the name, or write default"))
    config = load_data(
        document, lambda it: it.problem(name, line_of(document, it.path)), faults, notices
    )
    object.__setattr__(config, "base_dir", str(Path(name).expanduser().absolute().parent))
    return config


def load_data(
    data: object,
    place: Callable[[Finding], Problem],
    faults_of_text: Sequence[Finding] = (),
    notices_of_text: Sequence[Finding] = (),
) -> ClusterConfig:
    """`place` says where each finding was written."""

    def in_order(findings: list[Finding]) -> list[Problem]:
        return sorted(map(place, findings), key=lambda problem: problem.line or 0)

    try:
        check_size(data)
        translation = Translation(refuse_other_formats(data))
    except Invalid as invalid:
        raise ConfigError(in_order(invalid.findings)) from None
    config, faults = structure(translation.data)
    placed = {fault.path for fault in faults}
    faults += [fault for fault in translation.faults if fault.path not in placed]
    notices = [*notices_of_text, *translation.notices, *check_cluster(config, faults)]
    faults += faults_of_text
    if faults:
        raise ConfigError(in_order(faults))
    warn(in_order([*notices, *notices_about(config)]))
    return config
