"""Saving mounted files before a sync, so that they can come back without their old source.

Both scripts expect `$state` and `$node_folder`. The ledger is in the latter, which two sides share.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping

from raycluster_sdk.files.keeping import keeping_script
from raycluster_sdk.files.ledger import READING
from raycluster_sdk.files.remote import assign, scripts

_START = "saved=$state/saved_files state=$node_folder\n" + scripts("strict") + READING


def save_script(coming: Mapping[str, bytes]) -> str:
    """`coming` has the facts that each changing mount is about to get, by target."""
    script = _START + "declare -A coming=()\n"
    for target, facts in coming.items():
        script += assign(target=target, facts=base64.b64encode(facts).decode())
        script += "coming[$target]=$facts\n"
    return script + scripts("save")


def restore_script(kept_dir: str, owner: str) -> str:
    parts = scripts("ledger_writing", "lasting", "comparing") + keeping_script(kept_dir)
    return _START + assign(owner=owner, sources="none") + parts + scripts("restore")
