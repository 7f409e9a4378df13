"""The result of `Cluster.check`."""

from __future__ import annotations

from typing import Any

import attrs


@attrs.frozen
class Finding:
    """One thing that was checked on one node.

    Attributes:
        node: The node's name.
        ok: False for a problem. What could not be checked is no problem.
        subject: What was checked: `machine`, `login`, `tools`, `ray`, `versions`, `token`,
            `engine`, `image`, `gpus`, `disk`, `shm`, `open files`, `clock`, `other clusters`,
            `address`, `ports`, `network`, `storage` or `serve`.
        message: What was found and, for a problem, what to do about it.
        checked: False if it could not be checked, or only in part. The message then says why.
    """

    node: str
    ok: bool
    subject: str
    message: str
    checked: bool = True


@attrs.frozen(kw_only=True)
class CheckReport:
    """What `Cluster.check` found. Print it, or show it in a notebook.

    Attributes:
        cluster: The cluster's name.
        findings: Every finding, good or bad, node by node with the head's first.
    """

    cluster: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether no finding is a problem."""
        return all(finding.ok for finding in self.findings)

    def __str__(self) -> str:
        from raycluster_sdk.display.check import check_text

        return check_text(self)

    def _repr_html_(self) -> str:
        from raycluster_sdk.display.check import check_html

        return check_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
