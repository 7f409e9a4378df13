"""Only `serve` sees the dashboard's address as a URL. tests/matrix runs the real `serve`."""

import os
import subprocess

import pytest

from raycluster_sdk.runners.script import load_script


@pytest.mark.parametrize(
    ("command", "seen"),
    [
        ("serve a 'b c'", "http://h:1 a b c"),
        (
            "sh -c 'serve --address=http://$RAY_DASHBOARD_ADDRESS'",
            "http://h:1 --address=http://h:1",
        ),
        ("PATH=$HOME:$PATH; serve", "http://h:1"),
        ("PATH=$PATH:$_rc_state/bin timeout 5 serve", "http://h:1"),
        ("RAY_DASHBOARD_ADDRESS=https://x serve", "https://x"),
        ("RAY_DASHBOARD_ADDRESS=https://x env serve", "https://x"),
        ("unset RAY_DASHBOARD_ADDRESS; serve", "unset"),
        ("serve >/dev/null; printenv RAY_DASHBOARD_ADDRESS", "h:1"),
    ],
)
def test_what_serve_sees(command, seen, home, tmp_path):
    (home / "serve").write_text('#!/bin/sh\necho "${RAY_DASHBOARD_ADDRESS-unset}" "$@"')
    (home / "serve").chmod(0o755)
    state = tmp_path / "a [state] folder"
    state.mkdir()
    env = {**os.environ, "RAY_DASHBOARD_ADDRESS": "h:1", "_rc_state": str(state)}
    env["PATH"] = f"{home}:{env['PATH']}"
    script = f"{load_script('node', 'wrap_serve')}\n{command}"
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == f"{seen}\n"
