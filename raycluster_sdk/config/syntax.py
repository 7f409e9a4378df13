"""Why a file is not YAML, in words that name the likely cause and quote none of the file."""

from __future__ import annotations

import re

import yaml

from raycluster_sdk.config.findings import Finding
from raycluster_sdk.config.limits import TOO_DEEP
from raycluster_sdk.config.scalars import UNFILLED

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_CAUSES = (
    (r"^[ -]*\t", "YAML does not allow tabs for indentation; use spaces"),
    (r"^ *[\u00a0\u2000-\u200b\u3000]", "the indentation has a no-break space; use plain spaces"),
    (r"[:-][\u00a0\u2000-\u200b\u3000]", "a no-break space follows : or -; use a plain space"),
    (r"^(?:<{7}|={7}|>{7})", "this is a merge conflict marker; resolve the conflict"),
    (r"^\s*```", "this is a Markdown fence; remove it"),
    (
        r"""[{,]\s*[\w.-]+:\s[^"'{}]*\$\{""",
        'a variable inside {} needs quotes around its value, as in {value: "${NAME}"}',
    ),
    (r"^\s*\{[%{]|(?::|^\s*-)\s+(?:\{[{%]|%\(|@\w+@)|[\[,]\s*\$\{", f"this line {UNFILLED}"),
)


def explain(error: Exception, text: str) -> Finding:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        match = _UNPRINTABLE.search(text)
        if match is None:
            return Finding((), "not valid YAML: a backslash escape names no character")
        line = text.count("\n", 0, match.start()) + 1
        return Finding((), "not valid YAML: the file has a control character; remove it", line=line)
    lines = text.split("\n")
    at = min(error.problem_mark.line, len(lines) - 1)
    start = min(error.context_mark.line, at) if error.context_mark else at
    if "nesting depth" in (error.problem or ""):
        return Finding((), TOO_DEEP, line=at + 1)
    # The parser often notices only on the line after the mistake.
    for index in (at, max(at - 1, 0), start):
        for pattern, cause in _CAUSES:
            if re.search(pattern, lines[index][:1000]):
                return Finding((), cause, line=index + 1)
    if lines[at][error.problem_mark.column :].startswith("\t"):
        return Finding((), "YAML does not allow a tab here; use spaces", line=at + 1)
    # The parser quotes what it found; only its punctuation is safe to repeat.
    problem = re.sub(r",? (?:but found|but got) .*| '[^:,\]}-][^']*'", "", error.problem or "")
    context = f" ({error.context} from line {start + 1})" if error.context and start != at else ""
    return Finding(
        (), f"not valid YAML: {problem}{context}; check the indentation and quotes", line=at + 1
    )
