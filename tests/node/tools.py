"""Looking at real nodes, and processes that pass for Ray's where the real ones are not needed."""

import pytest

from raycluster_sdk import ApplyError
from raycluster_sdk.updater.decide.resolve import Layout
from raycluster_sdk.updater.observe.nodes import find

# Called as `~/standin SESSION_FOLDER`, it leaves a process that looks like a raylet. A shell
# would not do: while it forks, its child looks like a second one.
STANDIN = r"""#!/bin/bash
mkdir -p "$1/logs"
(exec -a /standin/raylet/raylet perl -e 'sleep 1000' raylet --log_dir="$1/logs") &>/dev/null &
until grep -qs '^/standin' "/proc/$!/cmdline"; do sleep 0.01; done
"""


def install_standin(host):
    host.path("~/standin").write_text(STANDIN)
    host.path("~/standin").chmod(0o755)


def allow_sudo(host, rule="ALL=(ALL) NOPASSWD: ALL"):
    host.run(f"echo 'ops {rule}' >/etc/sudoers; chmod 440 /etc/sudoers", "root")


async def observe(cluster, host):
    return await find(cluster.provider, Layout(cluster.config).spec(host.ip))


async def failure(call):
    """The error of the first node that an apply failed on."""
    with pytest.raises(ApplyError) as raised:
        await call
    return next(iter(raised.value.failed.values()))
