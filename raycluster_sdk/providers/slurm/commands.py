"""Slurm's commands, run on the login node for one cluster."""

from __future__ import annotations

import datetime
import functools
import re
import shlex
from collections.abc import AsyncIterable, Collection, Mapping

import attrs

from raycluster_sdk.concurrency import Latest, answering
from raycluster_sdk.config.hosts import Login, login_to
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import CommandError, ConfigError, UnreachableError
from raycluster_sdk.model.lease import SourceDownError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node import job_files
from raycluster_sdk.node.machine import Connect
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import FUNCTIONS
from raycluster_sdk.providers.slurm import queue, requests
from raycluster_sdk.providers.slurm.login_shell import read_login_shell
from raycluster_sdk.runners.helper.multiplexer import helper_source
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with, stream_script

_script = functools.partial(script_with, "providers.slurm")
_NO_SLURM = 127
# From list.sh, for a cluster that the config names and that has none of our jobs.
_NO_SUCH_CLUSTER = 3
_NO_CONTROLLER = re.compile(
    "Unable to contact|Socket timed out|Zero Bytes|configuration source|talking to the database"
)
# Slurm says this both of an impossible job and of one whose nodes are drained or down.
_NO_NODE = "Requested node configuration is not available"
# `--test-only` fails on these too, though the job would only wait.
_PASSING = re.compile(r"not available now|down, drained|are busy|temporarily|Immediate execution")
_SOON_S = 60
# For how long the login shell's environment is used: for a new job, and for the other commands.
_FRESH_S, _LASTING_S = 30, 600
_THIS_MACHINE = Login(name="this machine", address="localhost", direct=True)


class LoginNodes:
    """Remembers the login shell's environment for each connection to a login node."""

    def __init__(self) -> None:
        self._shells: dict[CommandRunner, Latest[str]] = {}

    def of(self, config: ClusterConfig, connect: Connect) -> LoginNode:
        if config.docker:
            raise ConfigError("containers are not supported on Slurm; remove `docker`")
        written = config.provider.login
        login = _THIS_MACHINE if written is None else login_to(config, written)
        runner = connect(login, config.auth)
        if runner not in self._shells:
            self._shells[runner] = Latest(
                lambda: read_login_shell(runner, login.name, is_callers=login.direct)
            )
        return LoginNode(config, login.name, runner, self._shells[runner])


@attrs.frozen
class LoginNode:
    config: ClusterConfig
    name: str
    runner: CommandRunner
    _shell: Latest[str]

    async def read_queue(self) -> queue.Queue:
        script = _script(
            "list",
            prefix=queue.name_prefix(self.config),
            fields=",".join(f"{field}:|" for field in queue.FIELDS),
            asked=",".join(sorted(queue.clusters_asked(self.config))),
        )
        try:
            output = await self._run("squeue", script)
        except CommandError as error:
            if error.exit_code == _NO_SUCH_CLUSTER and not _NO_CONTROLLER.search(error.output):
                raise ConfigError(f"Slurm refuses `clusters`: {_gist(error.output)}") from None
            raise self._unanswered("squeue", error) from None
        return queue.parse_queue(self.config, output)

    async def addresses(self, cluster: str, hosts: Collection[str]) -> Mapping[str, str]:
        """A name that resolves is its own address."""
        script = f"set -- {shlex.join(hosts)}\n" + _script("addresses", clusters=cluster)
        try:
            said = await self._run("sinfo", script)
        except CommandError as error:
            raise self._unanswered("sinfo", error) from None
        found = dict(re.findall(r"(?m)^address\|(.+)\|(.+)$", said))
        return {host: found.get(host, host) for host in hosts}

    async def final_state(self, job: queue.JobId) -> str:
        """Of a job that `squeue` has forgotten. Empty where accounting is off."""
        ask = shlex.join(["sacct", *job.where, "-X", "-n", "-P", f"-j{job.number}", "-oState"])
        return (await self._run("sacct", f"timeout 10 {ask} 2>/dev/null | tail -n 1")).strip()

    async def try_out(self, spec: NodeSpec) -> str:
        """Why the node's job would not start soon, if so. Raises `ConfigError` for a refusal."""
        options = queue.options_of(self.config, spec.settings.group)
        place = {x: options.get(x, "") for x in ("clusters", "partition", "nodelist", "exclude")}
        arguments = f"set -- {shlex.join(self._arguments(spec))}\n"
        try:
            said = await self._run("sbatch", arguments + _script("try_out", **place), _FRESH_S)
        except CommandError as error:
            if _PASSING.search(error.output):
                return _gist(error.output)
            if _NO_NODE in error.output:
                candidates = await self._run("sinfo", _script("candidates", **place))
                if why := requests.why_waiting(options, candidates):
                    return why
            raise self._refusal(spec, error) from None
        if why := requests.why_too_long(options, said):
            raise ConfigError(f"Slurm would never start the job of {spec.name}: {why}")
        times = re.findall(r"(?:start at|now) (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)", said)
        if len(times) != 2:
            return ""
        start, now = map(datetime.datetime.fromisoformat, times)
        return (
            f"Slurm expects to start it at {start}"
            if (start - now).total_seconds() > _SOON_S
            else ""
        )

    async def submit(self, spec: NodeSpec) -> None:
        drain_s, shell = queue.drain_seconds(self.config), NodeShell(spec, self.runner)
        job = "".join(
            (
                "#!/usr/bin/env bash\n",
                shell.preamble,
                _script("python"),
                _script("for_ray"),
                FUNCTIONS,
                job_files.functions(shell),
                f"remove_temp() (\n{node_script('remove_temp', usual='')}) >/dev/null\n",
                _script(
                    "job",
                    helper=helper_source(),
                    cluster=slug(spec.cluster),
                    node=spec.name,
                    drain_s=0 if spec.is_head else drain_s,
                ),
            )
        )
        facts = f"{queue.options_digest(self.config, spec.name)} {drain_s}"
        script = f"set -- {shlex.join(self._arguments(spec))}\n"
        script += _script("submit", job=job, node=spec.name, facts=facts)
        try:
            await self._run("sbatch", script, _FRESH_S)
        except CommandError as error:
            raise self._refusal(spec, error) from None

    async def cancel(self, node: str, job: queue.JobId) -> None:
        """The mark tells a watch that the job was not lost, should the caller get no further."""
        mark = f': 2>/dev/null >"$notes"/{shlex.quote(node)}.released'
        scancel = shlex.join(["scancel", *job.where, str(job.number)])
        # It fails for a job that has just ended. The queue tells what came of it.
        await self._run("scancel", f"{mark}; {scancel}; :")

    async def set_down(self, down: bool) -> None:
        """The mark goes with the last job's note. A full disk must not stand in `down`'s way."""
        script = ': 2>/dev/null >"$notes/down"; :' if down else 'rm -f "$notes/down"'
        await self._run("noting whether the cluster is down", script)

    async def clean_up(self, spec: NodeSpec) -> None:
        """A job that was lost has left its node's folder, which a shared home shows here too."""
        script = NodeShell(spec, self.runner).preamble + _script("forget", node=spec.name)
        remove = node_script("bootstrap_file", home="") + node_script("remove")
        script += f'for state in "$node_folder" "$side_b"; do (\n{remove}) || exit; done'
        await self._run("cleaning up", script)

    async def bridge(
        self, job: queue.JobId, stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        # A preempted job's steps get TERM when its grace time begins. This one ends with the job.
        step = _script("python") + 'trap "" TERM; exec "$python" -I -c "$0" bridge "$1"'
        srun = [
            *("srun", *job.where, f"--jobid={job.number}", "--overlap", "--nodes=1", "--ntasks=1"),
            *("--mem=0", "--gres=none", "--mpi=none", "--unbuffered", "--quiet", "--chdir=/"),
            *("--job-name=raycluster", "bash", "--norc", "-c", step, helper_source()),
            str(job.number),
        ]
        script = await self._preamble(_LASTING_S) + shlex.join(srun)
        return await stream_script(self.runner, self.name, script, stdout, stderr, stdin)

    async def _preamble(self, max_age: float) -> str:
        login = _script("login", cluster=slug(self.config.cluster_name))
        return login + await self._shell.get(max_age) + _script("ready")

    def _arguments(self, spec: NodeSpec) -> list[str]:
        """Of two equal options, the last counts."""
        options = {"output": "/dev/null", "chdir": "/", **spec.settings.sbatch}
        theirs = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in options.items()
            if value is not False
        ]
        name = queue.name_prefix(self.config) + spec.name
        ours = ["--parsable", "--nodes=1", "--no-requeue", f"--job-name={name}"]
        # An option that lacks its value takes the next word for it.
        return [*ours, *theirs, *ours]

    def _unanswered(self, command: str, error: CommandError) -> UnreachableError:
        is_down = _NO_CONTROLLER.search(error.output) or "can't be reached now" in error.output
        kind = SourceDownError if is_down else UnreachableError
        return kind(self.name, f"{command} failed: {_gist(error.output)}")

    def _refusal(self, spec: NodeSpec, error: CommandError) -> ConfigError | UnreachableError:
        if _NO_CONTROLLER.search(error.output):
            return self._unanswered("sbatch", error)
        options = ", ".join(f"{name}={value}" for name, value in spec.settings.sbatch.items())
        return ConfigError(
            f"Slurm refuses the job of {spec.name} (sbatch: {options or 'no options'}):"
            f" {_gist(error.output)}"
        )

    async def _run(self, purpose: str, script: str, max_age: float = _LASTING_S) -> str:
        script = await self._preamble(max_age) + script
        try:
            async with answering(self.name, purpose):
                output = await run_script(self.runner, self.name, purpose, script)
        except CommandError as error:
            if error.exit_code != _NO_SLURM or error.output:
                raise
            self._shell.expire()
            raise ConfigError(
                f"{self.name} has no squeue on its PATH, even in a login shell; set provider.login"
                " to a Slurm login node"
            ) from None
        return output.decode(errors="replace")


async def read_allocation(job: queue.Job, runner: CommandRunner) -> Mapping[str, float]:
    script = _script("allocation", megabytes=job.megabytes)
    output = await run_script(runner, job.node, "reading the allocation", script)
    return {name: int(amount) for name, amount in map(str.split, output.decode().splitlines())}


def _gist(output: str) -> str:
    lines = (re.sub(r"^s\w+: (error: )?", "", line) for line in output.strip().splitlines())
    return "; ".join(line for line in lines if line and "--help" not in line)[-600:]
