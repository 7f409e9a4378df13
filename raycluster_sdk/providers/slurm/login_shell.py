"""What the user's login shell adds to the environment, for Slurm's commands and so for jobs.

Start-up files can be slow and can start daemons, so they are read once and not for each command.
"""

from __future__ import annotations

import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping

from raycluster_sdk.concurrency import answering
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with

# Of Slurm's own variables, those that say where a user's jobs go and who pays for them.
_KEPT = re.compile(
    r"SLURM_(CONF.*|JWT|CLUSTERS)"
    r"|SBATCH_(ACCOUNT|CLUSTERS|CONSTRAINT|PARTITION|QOS|RESERVATION|TIMELIMIT|WCKEY)"
)
# The rest of Slurm's, and those of one shell or session. TMOUT would cut our `read`s short.
_DROPPED = re.compile(
    r"(SLURM|SBATCH_|SRUN_|SALLOC_|SQUEUE_|SCANCEL_|SACCT_|SINFO_|SSH_).*"
    r"|_|BASHOPTS|HOME|IFS|OLDPWD|PWD|SHELLOPTS|SHLVL|TMOUT"
)
_FUNCTION = re.compile(r"BASH_FUNC_([\w.:-]+)(?:%%|\(\))")


async def read_login_shell(runner: CommandRunner, host: str, *, is_callers: bool) -> str:
    """Bash that adds it. With `is_callers`, what the caller's own environment has set stays."""
    mark, purpose = secrets.token_hex(8), "reading the login shell's start-up files"
    script = script_with("providers.slurm", "login", cluster="")
    script += script_with("providers.slurm", "login_shell", mark=mark)
    async with answering(host, purpose):
        output = os.fsdecode(await run_script(runner, host, purpose, script))
    found = [
        dict(entry.partition("=")[::2] for entry in block.split("\0") if entry)
        for block in output.split(f"{mark}\n")[1::2]
    ]
    before, after = found[0], found[-1]
    first, second = (before, after) if is_callers else (after, before)
    folders = (folder for each in (first, second) for folder in each.get("PATH", "").split(":"))
    merged = {**second, **first, "PATH": ":".join(dict.fromkeys(filter(None, folders)))}
    return "".join(_exports({k: v for k, v in merged.items() if before.get(k) != v}))


def _exports(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if function := _FUNCTION.fullmatch(name):
            definition = shlex.quote(f"{function[1]} {value}")
            yield f"shopt -s extglob; eval {definition} && export -f {function[1]}\n"
        elif re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and (
            _KEPT.fullmatch(name) or not _DROPPED.fullmatch(name)
        ):
            yield f"export {name}={shlex.quote(value)}\n"
