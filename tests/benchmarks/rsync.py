"""rsync over the `ssh` program, with none of this machine's settings."""

import contextlib
import shlex

from tests.benchmarks.figures import output_of


def _ssh(rack, *options):
    settings = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
    flags = [f"-o{each}" for each in (*settings, "IdentitiesOnly=yes", *options)]
    return ["ssh", "-F", "/dev/null", "-i", rack.key, "-l", rack.user, *flags]


async def rsync(rack, origin, target, *options, flags="-a"):
    await output_of("rsync", flags, "-e", shlex.join(_ssh(rack, *options)), origin, target)


@contextlib.asynccontextmanager
async def kept_connections(rack, folder, *more, hosts=None):
    options = ("ControlMaster=auto", f"ControlPath={folder}/%h", "ControlPersist=600", *more)
    for host in hosts or rack:
        await output_of(*_ssh(rack, *options), host.ip, "true")
    try:
        yield options
    finally:
        for host in hosts or rack:
            await output_of(*_ssh(rack, *options), "-q", "-O", "exit", host.ip)
