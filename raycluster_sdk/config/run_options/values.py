"""The value syntaxes of `docker run`. Each parser raises `ValueError` for what it cannot read."""

from __future__ import annotations

import csv
import ipaddress
import posixpath
import re
from collections.abc import Callable
from fractions import Fraction

from raycluster_sdk.config.run_options.merge import Body, merge_into

# An engine refuses a lower limit, but only once the old container has been stopped.
LEAST_MEMORY = 6 * 2**20
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_ULIMITS = (
    "core|cpu|data|fsize|locks|memlock|msgqueue|nice|nofile|nproc|rss|rtprio|rttime|sigpending"
    "|stack"
)


def match(pattern: str, text: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, text, re.DOTALL):
        return found
    raise ValueError


def matching(pattern: str) -> Callable[[str], str]:
    return lambda text: match(pattern, text)[0]


def boolean(text: str) -> bool:
    return match("1|t|T|true|True|TRUE|0|f|F|false|False|FALSE", text)[0][0] in "1tT"


def integer(text: str) -> int:
    return _int64(int(match("[-+]?[0-9]{1,19}", text)[0]))


def _int64(number: int | Fraction) -> int:
    if not -(2**63) <= number < 2**63:
        raise ValueError
    return int(number)


def size(text: str) -> int:
    number, unit = match(rf"({_NUMBER}) ?(?:([kmgtp])(?:i?b)?|b)?", text.lower()).groups()
    return _int64(Fraction(number) * 1024 ** " kmgtp".index(unit or " "))


def memory_size(text: str) -> int:
    if 0 < (amount := size(text)) < LEAST_MEMORY:
        raise ValueError(text)
    return amount


def swap_size(text: str) -> int:
    return -1 if text == "-1" else size(text)


def nano_cpus(text: str) -> int:
    return _int64(Fraction(match(_NUMBER, text)[0]) * 10**9)


def duration(text: str) -> int:
    part = rf"({_NUMBER})(ns|us|ms|s|m|h)"
    parts = re.findall(part, match(f"0|(?:{part})+", text)[0])
    return _int64(sum(Fraction(number) * _NANOSECONDS[unit] for number, unit in parts))


def address(text: str) -> str:
    return str(ipaddress.ip_address(text))


def capability(text: str) -> str:
    name = text.strip().upper().removeprefix("CAP_")
    return name if name == "ALL" else f"CAP_{name}"


def pair(text: str) -> dict[str, str]:
    """`key=value`, or a bare key with an empty value."""
    key, _, value = text.partition("=")
    return {match(r"\S+", key.lstrip())[0]: value}


def setting(text: str) -> dict[str, str]:
    return pair(match(".+=.*", text)[0])


def fields(text: str) -> list[tuple[str, str | None]]:
    """One CSV row of `key=value` and bare keys."""
    try:
        (row,) = csv.reader([match(".+", text)[0]], strict=True)
    except csv.Error:
        raise ValueError from None
    parts = (field.partition("=") for field in row)
    return [(key, value if equals else None) for key, equals, value in parts]


def host_path(path: str, cwd: str) -> str:
    return posixpath.normpath(posixpath.join(cwd, path)) if path.startswith(".") else path


def extra_host(text: str) -> str:
    name, _, target = text.partition("=" if "=" in text else ":")
    if target != "host-gateway":
        target = target.removeprefix("[").removesuffix("]")
        address(target)
    return f"{match('[^:]+', name)[0]}:{target}"


def ulimit(text: str) -> Body:
    name, *limits = match(f"({_ULIMITS})=([^:]+)(?::([^:]+))?", text).groups()
    soft, hard = integer(limits[0]), integer(limits[1] or limits[0])
    if hard != -1 and (soft == -1 or soft > hard):
        raise ValueError
    return {"Name": name, "Soft": soft, "Hard": hard}


def restart_policy(text: str) -> Body:
    name, _, count = match("no|always|unless-stopped|on-failure(:[0-9]+)?", text)[0].partition(":")
    return {"Name": name, "MaximumRetryCount": integer(count or "0")}


def throttle(rate: Callable[[str], int]) -> Callable[[str], Body]:
    def parse(text: str) -> Body:
        path, limit = match("(/dev/[^:]+):(.+)", text).groups()
        return {"Path": path, "Rate": rate(limit)}

    return parse


def tmpfs(text: str) -> dict[str, str]:
    path, _, options = match("/.*", text)[0].partition(":")
    return {path: options}


def volume(text: str, cwd: str) -> Body:
    if ":" not in text:
        return {"Volumes": {match("/.+", text)[0]: {}}}
    source, rest = match("([^:]+)(:/[^:]*(?::[^:]+)?)", text).groups()
    source = match(r"/.*|[A-Za-z0-9][\w.-]+", host_path(source, cwd))[0]
    return {"HostConfig": {"Binds": [source + rest]}}


def device(text: str) -> Body:
    if re.fullmatch(r"[\w.-]+/[\w.-]+=[\w.:-]+", text):
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": [text]}]}
    source, target, mode = match("([^:]+)(?::(/[^:]*))?(?::([rwm]{1,3}))?", text).groups()
    found = {"PathOnHost": source, "PathInContainer": match("/.*", target or source)[0]}
    return {"Devices": [found | {"CgroupPermissions": mode or "rwm"}]}


def gpus(text: str) -> Body:
    row = [("count", key) if value is None else (key, value) for key, value in fields(text)]
    given = dict(row)
    known = {"count", "device", "driver", "capabilities", "options"}
    # An unquoted `device=0,1` reads as a device and a count, which the engine refuses at start.
    if len(given) < len(row) or given.keys() - known or {"count", "device"} <= given.keys():
        raise ValueError
    request: Body = {"Driver": given.get("driver", ""), "Capabilities": [["gpu"]], "Options": {}}
    if "device" in given:
        request["DeviceIDs"] = match(".+", given["device"])[0].split(",")
    else:
        count = given.get("count", "1")
        request["Count"] = -1 if count == "all" else integer(count)
    if "capabilities" in given:
        request["Capabilities"] = [[*given["capabilities"].split(","), "gpu"]]
    if "options" in given:
        request["Options"] = {key: value or "" for key, value in fields(given["options"])}
    return request


def _switch(value: str | None) -> bool:
    return value is None or boolean(value)


def _mount_field(key: str, value: str | None, cwd: str) -> Body:
    if key in ("readonly", "ro"):
        return {"ReadOnly": _switch(value)}
    if key == "volume-nocopy":
        return {"VolumeOptions": {"NoCopy": _switch(value)}}
    if key == "bind-nonrecursive":
        return {"BindOptions": {"NonRecursive": _switch(value)}}
    match key, value:
        case "type", str(kind):
            return {"Type": match("bind|volume|tmpfs|image", kind.lower())[0]}
        case "source" | "src", str(path):
            return {"Source": host_path(path, cwd)}
        case "target" | "dst" | "destination", str(path):
            return {"Target": match("/.*", path)[0]}
        case "consistency", str(level):
            return {"Consistency": level.lower()}
        case "bind-propagation", str(mode):
            return {"BindOptions": {"Propagation": mode.lower()}}
        case "bind-recursive", "enabled" | "disabled":
            return {"BindOptions": {"NonRecursive": True}} if value == "disabled" else {}
        case "volume-subpath", str(path):
            return {"VolumeOptions": {"Subpath": path}}
        case "volume-label", str(label):
            return {"VolumeOptions": {"Labels": pair(label)}}
        case "volume-driver", str(name):
            return {"VolumeOptions": {"DriverConfig": {"Name": name}}}
        case "volume-opt", str(option):
            return {"VolumeOptions": {"DriverConfig": {"Options": pair(option)}}}
        case "tmpfs-size", str(amount):
            return {"TmpfsOptions": {"SizeBytes": size(amount)}}
        case "tmpfs-mode", str(mode):
            return {"TmpfsOptions": {"Mode": int(match("[0-7]{1,5}", mode)[0], 8)}}
    raise ValueError


def mount(text: str, cwd: str) -> Body:
    found: Body = {"Type": "volume"}
    for key, value in fields(text):
        merge_into(found, _mount_field(key.lower(), value, cwd))
    options = {key for key in found if key.endswith("Options")}
    if "Target" not in found or options - {f"{found['Type'].title()}Options"}:
        raise ValueError
    return found


def _port_range(text: str) -> range:
    first, last = match("([0-9]{1,5})(?:-([0-9]{1,5}))?", text).groups()
    ports = range(int(first), int(last or first) + 1)
    if not ports or ports[-1] > 65535:
        raise ValueError
    return ports


def ports(text: str) -> list[str]:
    numbers, protocol = match("([^/]+)(?:/(tcp|udp|sctp))?", text.lower()).groups()
    return [f"{port}/{protocol or 'tcp'}" for port in _port_range(numbers)]


def publish(text: str) -> Body:
    if "=" in text:
        given = {key: value or "" for key, value in fields(text)}
        if given.keys() - {"published", "target", "protocol"}:
            raise ValueError
        text = f"{given.get('published', '')}:{given.get('target')}/{given.get('protocol', 'tcp')}"
    ip, outer, inner = match("(?:(?:(.*):)?([^:]*):)?([^:]+)", text).groups("")
    if ip := ip.removeprefix("[").removesuffix("]"):
        address(ip)
    inside = ports(inner)
    outside = [str(port) for port in _port_range(outer)] if outer else [""] * len(inside)
    if len(inside) == 1 and len(outside) > 1:
        outside = [f"{outside[0]}-{outside[-1]}"]
    pairs = zip(inside, outside, strict=True)
    bindings = {port: [{"HostIp": ip, "HostPort": host_port}] for port, host_port in pairs}
    return {"ExposedPorts": {port: {} for port in inside}, "HostConfig": {"PortBindings": bindings}}


def endpoint_field(key: str, value: str) -> Body:
    if key == "alias":
        return {"Aliases": [value]}
    if key in ("ip", "ip6"):
        return {"IPAMConfig": {"IPv4Address" if key == "ip" else "IPv6Address": address(value)}}
    if key == "driver-opt":
        return {"DriverOpts": setting(value)}
    raise ValueError


def network(text: str) -> tuple[str, Body]:
    """The network's name, and the container's settings on it."""
    name, endpoint = text, Body()
    if "=" in text:
        name = ""
        for key, value in fields(text):
            if key == "name":
                name = value or ""
            else:
                merge_into(endpoint, endpoint_field(key, value or ""))
    return match(".+", name)[0], endpoint
