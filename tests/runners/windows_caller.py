"""What a Windows caller must be able to do. A program, so that a Windows Python can run it too.

Arguments: a host's address, a user and a key file. Elsewhere it first hides what Windows lacks.
"""

import asyncio
import importlib
import os
import pkgutil
import signal
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path

_POSIX_ONLY = {
    os: "O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_NOCTTY O_CLOEXEC getuid geteuid getgid killpg getpgid "
    "setsid fork uname chown fchmod mkfifo sysconf",
    signal: "SIGKILL SIGHUP SIGPIPE",
    socket: "AF_UNIX TCP_QUICKACK",
    asyncio: "open_unix_connection start_unix_server",
}


def pretend_to_be_windows():
    # Libraries choose their own code for the platform, and must go on working here.
    for name in ("raycluster_sdk.runners.ssh.loading", "aiodocker", "rich.live"):
        importlib.import_module(name)
    for name in [name for name in sys.modules if name.startswith("raycluster_sdk")]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(("fcntl", "grp", "pwd", "resource", "termios")))
    sys.modules["socket"] = type(sys)("socket")
    vars(sys.modules["socket"]).update(vars(socket))
    for module, names in _POSIX_ONLY.items():
        for name in names.split():
            delattr(sys.modules[module.__name__], name)
    sysconfig.get_config_vars()
    os.O_BINARY = 0
    os.environ["USER"] = "me"
    sys.platform = "win32"


async def points_to_wsl(call):
    try:
        await call
    except Exception as error:
        return "WSL" in str(error)
    return False


async def main(address, user, key):
    import raycluster_sdk
    from raycluster_sdk import Cluster, ClusterConfig

    for module in pkgutil.walk_packages(raycluster_sdk.__path__, "raycluster_sdk."):
        if module.name != "raycluster_sdk.supervisor.host":  # It runs on the head.
            importlib.import_module(module.name)

    def config(**keys):
        auth = {"ssh_user": user, "ssh_private_key": key} | keys.pop("auth", {})
        provider = {"type": "local", "head_ip": address}
        return ClusterConfig.from_dict({"provider": provider, "auth": auth} | keys)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sub").mkdir()
        Path(folder, "sub", "data").write_bytes(b"a\r\nb\x1a\n")
        # The failing command ends `up` just before Ray would start.
        setup = ["od -An -tx1 ~/app/sub/data; false"]
        mounted = config(file_mounts={"~/app": folder}, setup_commands=setup)
        async with Cluster(mounted) as cluster:
            try:
                await cluster.up()
            except raycluster_sdk.ApplyError as error:
                print("mounted", *error.failed[address].output.split())
            await cluster.down()
    async with Cluster(config(auth={"jump_host": address})) as cluster:
        print("jumped", len((await cluster.plan()).actions))
    print("pinned", (Path.home() / ".ssh/known_hosts").read_text().split()[0])
    for name, refused in {
        "containers": config(docker={"image": "x"}),
        "engine": ClusterConfig.from_dict(
            {"provider": {"type": "docker"}, "docker": {"image": "x"}}
        ),
        "local": ClusterConfig.local(workers=0),
    }.items():
        async with Cluster(refused) as cluster:
            print(name, await points_to_wsl(cluster.up()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, asyncio.Runner() as runner:
        os.environ["HOME"] = os.environ["USERPROFILE"] = home
        runner.get_loop()
        if sys.platform != "win32":
            pretend_to_be_windows()
        runner.run(main(*sys.argv[1:]))
