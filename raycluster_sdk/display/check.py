"""The text and HTML forms of a check's report. Problems come first, and long lists are cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from raycluster_sdk.display.markup import GREEN, GREY, RED, Html, badge, card, folded, muted, table
from raycluster_sdk.display.text import counted, printable, span_of

if TYPE_CHECKING:
    from raycluster_sdk.model.check import CheckReport, Finding

_MOST_ROWS = 60
_MARKS = ("FAIL", "skip", "ok")
_Row = tuple[str, str, str]


def check_text(report: CheckReport) -> str:
    lines = [f"Check of cluster {report.cluster}: {_summary(report)}"]
    for mark in _MARKS:
        rows = _rows(report.findings, mark)
        shown = rows[:_MOST_ROWS]
        widths = [max((len(row[column]) for row in shown), default=0) for column in (0, 1)]
        lines += [
            f"  {mark:<4}  {subject:<{widths[0]}}  {nodes:<{widths[1]}}  {message}"
            for subject, nodes, message in shown
        ]
        if len(rows) > len(shown):
            lines.append(f"  {mark:<4}  and {len(rows) - len(shown)} more in report.findings")
    return "\n".join(map(printable, lines))


def check_html(report: CheckReport) -> str:
    problems, unchecked, passed = (_rows(report.findings, mark) for mark in _MARKS)
    return card(
        f"Check of cluster {report.cluster}",
        badge(_summary(report), GREEN if report.ok else RED),
        _table(problems, RED) if problems else "",
        folded("What could not be checked", _table(unchecked, GREY)) if unchecked else "",
        folded("What passed", _table(passed, GREEN)) if passed else "",
    )


def _table(rows: Sequence[_Row], colour: str) -> Html:
    cells: list[Sequence[str]] = [(badge(row[0], colour), *row[1:]) for row in rows[:_MOST_ROWS]]
    if len(rows) > len(cells):
        cells.append(("", "", muted(f"and {len(rows) - len(cells)} more in report.findings")))
    return table(cells)


def _summary(report: CheckReport) -> str:
    problems = sum(not finding.ok for finding in report.findings)
    nodes = counted(len({finding.node for finding in report.findings}), "node")
    return f"{counted(problems, 'problem') if problems else 'no problems'} ({nodes} checked)"


def _mark(finding: Finding) -> str:
    return "FAIL" if not finding.ok else "ok" if finding.checked else "skip"


def _rows(findings: Iterable[Finding], mark: str) -> list[_Row]:
    """By subject, with the nodes that have the same message in one row."""
    subjects: dict[str, dict[str, list[str]]] = {}
    for each in findings:
        if _mark(each) == mark:
            message = " ".join(line.strip() for line in each.message.splitlines())
            subjects.setdefault(each.subject, {}).setdefault(message, []).append(each.node)
    return [
        (subject, span_of(nodes), message)
        for subject, messages in subjects.items()
        for message, nodes in messages.items()
    ]
