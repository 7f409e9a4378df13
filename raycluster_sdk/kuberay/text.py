"""A manifest as YAML that every reader takes the same way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

# Readers differ in what they take for a number, a date or a boolean, so only words go unquoted.
_WORD = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/][A-Za-z0-9_./-]*")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if _WORD.fullmatch(text) else "|" if text.endswith("\n") else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def manifest_text(manifest: Mapping[str, Any]) -> str:
    """It is ASCII, so that it can be saved in any encoding."""
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=2**30)
