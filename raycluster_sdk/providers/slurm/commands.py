"""Slurm's commands, run on the login node for one cluster."""

from __future__ import annotations

import datetime
import functools
import re
import shlex
from collections.abc import AsyncIterable, Mapping
from importlib import resources

import attrs

from raycluster_sdk.concurrency import answering
from raycluster_sdk.config.model import ClusterConfig
from raycluster_sdk.errors import CommandError, ConfigError, UnreachableError
from raycluster_sdk.model.names import slug
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.spec import NodeSpec
from raycluster_sdk.node.node_shell import NodeShell, node_script
from raycluster_sdk.node.processes import FUNCTIONS
from raycluster_sdk.providers.slurm import queue
from raycluster_sdk.runners.protocol import CommandRunner
from raycluster_sdk.runners.script import run_script, script_with, stream_script

_script = functools.partial(script_with, "providers.slurm")
_NO_SLURM = 127
_NO_CONTROLLER = re.compile("Unable to contact|Socket timed out|Zero Bytes|configuration source")
# `--test-only` fails on these too, though the job would only wait.
_PASSING = re.compile(r"not available now|down, drained|are busy|temporarily|Immediate execution")
_SOON_S = 60


@attrs.frozen
class LoginNode:
    config: ClusterConfig
    name: str
    runner: CommandRunner

    async def read_queue(self) -> queue.Queue:
        try:
            output = await self._run(
                "squeue", _script("list", prefix=queue.name_prefix(self.config))
            )
        except CommandError as error:
            raise UnreachableError(self.name, f"squeue failed: {_gist(error.output)}") from None
        return queue.parse_queue(self.config, output)

    async def final_state(self, job: int) -> str:
        """Of a job that `squeue` has forgotten. Empty where accounting is off."""
        ask = f"timeout 10 sacct -X -n -P -j {job} -o State 2>/dev/null | tail -n 1"
        return (await self._run("sacct", ask)).strip()

    async def try_out(self, spec: NodeSpec) -> str:
        """Why the node's job would not start soon, if so. Raises `ConfigError` for a refusal."""
        arguments = f"set -- {shlex.join(self._arguments(spec))}\n"
        try:
            said = await self._run("sbatch", arguments + _script("try_out"))
        except CommandError as error:
            if _PASSING.search(error.output):
                return _gist(error.output)
            raise self._refusal(spec, error) from None
        if why := queue.why_too_long(spec.settings.sbatch, said):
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
        drain_s = queue.drain_seconds(self.config)
        job = "".join(
            (
                "#!/usr/bin/env bash\n",
                NodeShell(spec, self.runner).preamble,
                _script("python"),
                FUNCTIONS,
                f"remove_temp() {{\n{node_script('remove_temp', usual='')}}}\n",
                _script(
                    "job",
                    keeper=_keeper(),
                    cluster=slug(spec.cluster),
                    node=spec.name,
                    drain_s=0 if spec.is_head else drain_s,
                ),
            )
        )
        facts = f"{queue.options_digest(self.config, spec.name)} {drain_s}"
        arguments = f"set -- {shlex.join(self._arguments(spec))}\n"
        try:
            await self._run(
                "sbatch", arguments + _script("submit", job=job, node=spec.name, facts=facts)
            )
        except CommandError as error:
            raise self._refusal(spec, error) from None

    async def cancel(self, job: int) -> None:
        # It fails for a job that has just ended. The queue tells what came of it.
        await self._run("scancel", f"scancel {job}; :")

    async def forget(self, spec: NodeSpec) -> None:
        """A job that was lost has left its node's folder, which a shared home shows here too."""
        script = NodeShell(spec, self.runner).preamble + _script("forget", node=spec.name)
        script += node_script("bootstrap_file", home="") + node_script("remove")
        await self._run("cleaning up", script)

    async def bridge(
        self, job: int, stdin: AsyncIterable[bytes], stdout: Sink, stderr: Sink
    ) -> int:
        step = _script("python") + 'exec "$python" -I -c "$0" bridge "$1"'
        srun = [
            *("srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", "--mem=0"),
            *("--gres=none", "--mpi=none", "--unbuffered", "--quiet", "--chdir=/"),
            *("--job-name=raycluster", "bash", "--norc", "-c", step, _keeper(), str(job)),
        ]
        script = self._preamble + shlex.join(srun)
        return await stream_script(self.runner, self.name, script, stdout, stderr, stdin)

    @property
    def _preamble(self) -> str:
        return _script("login", cluster=slug(self.config.cluster_name))

    def _arguments(self, spec: NodeSpec) -> list[str]:
        """Of two equal options, the last counts."""
        options = {"output": "/dev/null", "chdir": "/", **spec.settings.sbatch}
        theirs = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in options.items()
            if value is not False
        ]
        name = queue.name_prefix(self.config) + spec.name
        return [*theirs, "--parsable", "--nodes=1", "--no-requeue", f"--job-name={name}"]

    def _refusal(self, spec: NodeSpec, error: CommandError) -> ConfigError | UnreachableError:
        if _NO_CONTROLLER.search(error.output):
            return UnreachableError(self.name, f"sbatch failed: {_gist(error.output)}")
        options = ", ".join(f"{name}={value}" for name, value in spec.settings.sbatch.items())
        return ConfigError(
            f"Slurm refuses the job of {spec.name} (sbatch: {options or 'no options'}):"
            f" {_gist(error.output)}"
        )

    async def _run(self, purpose: str, script: str) -> str:
        try:
            async with answering(self.name, purpose):
                output = await run_script(self.runner, self.name, purpose, self._preamble + script)
        except CommandError as error:
            if error.exit_code != _NO_SLURM or error.output:
                raise
            raise ConfigError(
                f"{self.name} has no squeue on its PATH; set provider.login to a Slurm login node"
            ) from None
        return output.decode(errors="replace")


async def read_allocation(node: str, runner: CommandRunner) -> Mapping[str, float]:
    output = await run_script(runner, node, "reading the allocation", _script("allocation"))
    return {name: int(amount) for name, amount in map(str.split, output.decode().splitlines())}


@functools.cache
def _keeper() -> str:
    return (resources.files(__package__) / "keeper.py").read_text()


def _gist(output: str) -> str:
    lines = (re.sub(r"^s\w+: (error: )?", "", line) for line in output.strip().splitlines())
    return "; ".join(line for line in lines if line and "--help" not in line)[-600:]
