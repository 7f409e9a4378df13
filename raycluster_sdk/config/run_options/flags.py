"""Each flag of `docker run`, and its part of the Engine API's create body."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from raycluster_sdk.config.run_options import values
from raycluster_sdk.config.run_options.merge import Body


@attrs.frozen(repr=False)
class Surroundings:
    """What the Docker CLI would read on the host. `files` are keyed by the path as written."""

    files: Mapping[str, str]
    environ: Mapping[str, str]
    cwd: str


@attrs.frozen
class Flag:
    build: Callable[[str, Surroundings], Body]
    # Completes "FLAG takes ...".
    takes: str
    is_switch: bool = False


def _at(path: str, parse: Callable[[str], Any] = str, takes: str = "a value") -> Flag:
    """A flag that sets one field; a path that ends in `[]` is a list to add to."""

    def build(text: str, host: Surroundings) -> Body:
        value: Any = [parse(text)] if path.endswith("[]") else parse(text)
        for key in reversed(path.removesuffix("[]").split(".")):
            value = {key: value}
        return Body(value)

    return Flag(build, takes, is_switch=parse is values.boolean)


def _host(path: str, parse: Callable[[str], Any] = str, takes: str = "a value") -> Flag:
    return _at(f"HostConfig.{path}", parse, takes)


def _variable(text: str, host: Surroundings) -> str:
    name = values.match("[^=]+", text.partition("=")[0])[0]
    return f"{name}={host.environ[name]}" if text in host.environ else text


def _lines(path: str, host: Surroundings) -> list[str]:
    lines = host.files[path].removeprefix("\ufeff").split("\n")
    lines = [line.lstrip().removesuffix("\r") for line in lines]
    pattern = r"[^=\s]+(=[^\x00]*)?"
    return [values.match(pattern, line)[0] for line in lines if line and line[0] != "#"]


def _env_file(path: str, host: Surroundings) -> Body:
    variables = (_variable(line, host) for line in _lines(path, host))
    return {"Env": [variable for variable in variables if "=" in variable]}


def _label_file(path: str, host: Surroundings) -> Body:
    return {"Labels": dict(line.split("=", 1) for line in _lines(path, host) if "=" in line)}


def _security_option(text: str, host: Surroundings) -> Body:
    if text == "systempaths=unconfined":
        return {"HostConfig": {"MaskedPaths": [], "ReadonlyPaths": []}}
    values.match("no-new-privileges|.+[=:].+", text)
    if path := file_named("--security-opt", text):
        text = "seccomp=" + json.dumps(json.loads(host.files[path]), separators=(",", ":"))
    return {"HostConfig": {"SecurityOpt": [text]}}


def _no_healthcheck(text: str, host: Surroundings) -> Body:
    return {"Healthcheck": {"Test": ["NONE"]}} if values.boolean(text) else {}


def _implied(text: str, host: Surroundings) -> Body:
    values.boolean(text)
    return {}


def _endpoint(key: str, takes: str) -> Flag:
    return _at(FIRST_ENDPOINT, lambda text: values.endpoint_field(key, text), takes)


def file_named(flag: str, value: str) -> str | None:
    """The host's file that this option reads, if any."""
    if flag in FILE_FLAGS:
        return value
    profile = flag == "--security-opt" and value.startswith(("seccomp=", "seccomp:"))
    return value[8:] if profile and value[8:] not in ("", "unconfined", "builtin") else None


# These two keys collect network settings, which are combined once every flag is read.
NETWORKS, FIRST_ENDPOINT = "networks", "first endpoint"
FILE_FLAGS = ("--env-file", "--label-file")

_SWITCH = (values.boolean, "no value, or =true or =false")
_SIZE = (values.size, "a size such as 512m or 8g")
_INTEGER = (values.integer, "a whole number")
_DURATION = (values.duration, "a duration such as 30s or 1m30s")
_SETTING = (values.setting, "KEY=VALUE")
_CPU_SET = (values.matching(r"([0-9]+(-[0-9]+)?(,|\Z))*"), "a list such as 0-3,8")
_BYTE_RATE = (values.throttle(values.size), "a device and a rate, such as /dev/sda:10mb")
_IO_RATE = (values.throttle(values.integer), "a device and a rate, such as /dev/sda:1000")
_LINES = "a file with NAME=VALUE on each line"
_IMPLIED = ("detach", "interactive", "tty", "rm", "quiet", "sig-proxy", "disable-content-trust")

FLAGS: Mapping[str, Flag] = {
    **{f"--{name}": Flag(_implied, _SWITCH[1], is_switch=True) for name in _IMPLIED},
    "--add-host": _host("ExtraHosts[]", values.extra_host, "NAME:ADDRESS"),
    "--blkio-weight": _host("BlkioWeight", *_INTEGER),
    "--cap-add": _host("CapAdd[]", values.capability),
    "--cap-drop": _host("CapDrop[]", values.capability),
    "--cgroup-parent": _host("CgroupParent"),
    "--cgroupns": _host("CgroupnsMode", values.matching("host|private|"), "host or private"),
    "--cpu-period": _host("CpuPeriod", *_INTEGER),
    "--cpu-quota": _host("CpuQuota", *_INTEGER),
    "--cpu-shares": _host("CpuShares", *_INTEGER),
    "--cpus": _host("NanoCpus", values.nano_cpus, "a number such as 4 or 1.5"),
    "--cpuset-cpus": _host("CpusetCpus", *_CPU_SET),
    "--cpuset-mems": _host("CpusetMems", *_CPU_SET),
    "--device": _at("HostConfig", values.device, "HOST_PATH[:CONTAINER_PATH][:rwm] or a CDI name"),
    "--device-cgroup-rule": _host(
        "DeviceCgroupRules[]",
        values.matching(r"[acb] ([0-9]+|\*):([0-9]+|\*) [rwm]{1,3}"),
        "a quoted rule such as 'c 189:* rwm'",
    ),
    "--device-read-bps": _host("BlkioDeviceReadBps[]", *_BYTE_RATE),
    "--device-read-iops": _host("BlkioDeviceReadIOps[]", *_IO_RATE),
    "--device-write-bps": _host("BlkioDeviceWriteBps[]", *_BYTE_RATE),
    "--device-write-iops": _host("BlkioDeviceWriteIOps[]", *_IO_RATE),
    "--dns": _host("Dns[]", values.address, "an IP address"),
    "--dns-option": _host("DnsOptions[]"),
    "--dns-search": _host("DnsSearch[]"),
    "--domainname": _at("Domainname"),
    "--entrypoint": _at("Entrypoint[]"),
    "--env": Flag(lambda text, host: {"Env": [_variable(text, host)]}, "NAME=VALUE or NAME"),
    "--env-file": Flag(_env_file, _LINES),
    "--expose": _at(
        "ExposedPorts",
        lambda text: {port: {} for port in values.ports(text)},
        "a port or a range, such as 8000-8010/tcp",
    ),
    "--gpus": _host("DeviceRequests[]", values.gpus, "all, a count, or '\"device=0,1\"'"),
    "--group-add": _host("GroupAdd[]"),
    "--health-cmd": _at("Healthcheck.Test", lambda text: ["CMD-SHELL", text]),
    "--health-interval": _at("Healthcheck.Interval", *_DURATION),
    "--health-retries": _at("Healthcheck.Retries", *_INTEGER),
    "--health-start-period": _at("Healthcheck.StartPeriod", *_DURATION),
    "--health-timeout": _at("Healthcheck.Timeout", *_DURATION),
    "--hostname": _at("Hostname"),
    "--init": _host("Init", *_SWITCH),
    "--ip": _endpoint("ip", "an IPv4 address"),
    "--ip6": _endpoint("ip6", "an IPv6 address"),
    "--ipc": _host(
        "IpcMode",
        values.matching("host|private|shareable|none|container:.+|"),
        "host, private, shareable, none or container:NAME",
    ),
    "--label": _at("Labels", values.pair, "KEY=VALUE or KEY"),
    "--label-file": Flag(_label_file, _LINES),
    "--log-driver": _host("LogConfig.Type"),
    "--log-opt": _host("LogConfig.Config", *_SETTING),
    "--memory": _host("Memory", values.memory_size, "a size such as 8g, and at least 6m"),
    "--memory-reservation": _host("MemoryReservation", *_SIZE),
    "--memory-swap": _host("MemorySwap", values.swap_size, "a size such as 8g, or -1"),
    "--memory-swappiness": _host("MemorySwappiness", *_INTEGER),
    "--mount": Flag(
        lambda text, host: {"HostConfig": {"Mounts": [values.mount(text, host.cwd)]}},
        "fields such as type=bind,source=/data,target=/data,readonly",
    ),
    "--network": _at(f"{NETWORKS}[]", values.network, "a name, or name=NAME,alias=ALIAS,ip=IP"),
    "--network-alias": _endpoint("alias", "a name"),
    "--no-healthcheck": Flag(_no_healthcheck, _SWITCH[1], is_switch=True),
    "--oom-kill-disable": _host("OomKillDisable", *_SWITCH),
    "--oom-score-adj": _host("OomScoreAdj", *_INTEGER),
    "--pid": _host("PidMode", values.matching("host|container:.+|"), "host or container:NAME"),
    "--pids-limit": _host("PidsLimit", *_INTEGER),
    "--privileged": _host("Privileged", *_SWITCH),
    "--publish": Flag(
        lambda text, _: values.publish(text), "[[ADDRESS:]HOST_PORT:]CONTAINER_PORT[/PROTOCOL]"
    ),
    "--publish-all": _host("PublishAllPorts", *_SWITCH),
    "--read-only": _host("ReadonlyRootfs", *_SWITCH),
    "--restart": _host(
        "RestartPolicy", values.restart_policy, "no, always, unless-stopped or on-failure[:COUNT]"
    ),
    "--runtime": _host("Runtime"),
    "--security-opt": Flag(_security_option, "KEY=VALUE, where a seccomp profile is a JSON file"),
    "--shm-size": _host("ShmSize", *_SIZE),
    "--stop-signal": _at("StopSignal"),
    "--stop-timeout": _at("StopTimeout", *_INTEGER),
    "--storage-opt": _host("StorageOpt", *_SETTING),
    "--sysctl": _host("Sysctls", *_SETTING),
    "--tmpfs": _host("Tmpfs", values.tmpfs, "/PATH[:OPTIONS]"),
    "--ulimit": _host("Ulimits[]", values.ulimit, "NAME=SOFT[:HARD], such as nofile=65536:65536"),
    "--user": _at("User"),
    "--userns": _host("UsernsMode"),
    "--uts": _host("UTSMode", values.matching("host|"), "host"),
    "--volume": Flag(
        lambda text, host: values.volume(text, host.cwd),
        "[SOURCE:]/TARGET[:OPTIONS], where the source is a volume or starts with / or ./ "
        "(~ is expanded only at the start of an unquoted word)",
    ),
    "--volume-driver": _host("VolumeDriver"),
    "--volumes-from": _host("VolumesFrom[]"),
    "--workdir": _at("WorkingDir", values.matching("/.*|"), "an absolute path"),
}

ALIASES = {
    "--dns-opt": "--dns-option",
    "--net": "--network",
    "--net-alias": "--network-alias",
    "-P": "--publish-all",
    "-c": "--cpu-shares",
    "-d": "--detach",
    "-e": "--env",
    "-h": "--hostname",
    "-i": "--interactive",
    "-l": "--label",
    "-m": "--memory",
    "-p": "--publish",
    "-q": "--quiet",
    "-t": "--tty",
    "-u": "--user",
    "-v": "--volume",
    "-w": "--workdir",
}

# These have no field in the create body, so `docker.engine_options` cannot set them either.
REFUSED = {
    "--name": "set docker.container_name instead",
    "--platform": "name that platform's image by its digest instead",
    "--pull": "set docker.pull_before_run instead",
}
