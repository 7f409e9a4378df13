"""Reading `~/.ssh/config` for one host, by the rules of ssh_config(5).

asyncssh's reader refuses valid files over settings that we never use, and `ssh -G` is not always
there, costs a process for each host, and prints paths with spaces ambiguously. So this module
chooses the lines that apply, and looks into no others. The tests compare it with `ssh -G`.
"""

from __future__ import annotations

import contextlib
import getpass
import glob
import hashlib
import ipaddress
import os
import re
import shlex
import socket
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import ifaddr

_LINE = re.compile(r"(?m)^[ \t]*(\w+)(?:[ \t]*=[ \t]*|[ \t]+)(.*)")
_WORD = re.compile(r"""(?:\\["'\\ ]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'])+|["']""")
_QUOTING = re.compile(r"""\\(["'\\ ])|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
_DEEPEST_INCLUDE = 16


@attrs.frozen
class Line:
    """One line of a config file. `keyword` is in lower case, and `text` is the rest, as written."""

    keyword: str
    text: str
    file: Path
    number: int

    def error(self, problem: object) -> ValueError:
        return ValueError(f"{self.file} line {self.number}: {problem}")

    def words(self) -> list[str]:
        """The arguments, without their quotes and without a trailing comment."""
        words = []
        for word in _WORD.findall(self.text):
            if word.startswith("#"):
                break
            if word in ('"', "'"):
                raise self.error("a quote is never closed")
            words.append(_QUOTING.sub(_unquote, word))
        return words


def _unquote(found: re.Match[str]) -> str:
    return found[1] or re.sub(r"""\\(["'\\])""", r"\1", found[2] or found[3] or "")


class HostSettings:
    """The lines that apply to `alias`. `user` and `port` beat the file, like ssh's `-l` and `-p`.

    `succeeds` answers for the command of a `Match exec`. A bad line raises `ValueError`.
    """

    def __init__(
        self, alias: str, user: str | None, port: int | None, succeeds: Callable[[str], bool]
    ) -> None:
        self.alias = alias
        self.lines: list[Line] = []
        self._user, self._port, self._succeeds = user, port, succeeds
        self._final_name: str | None = None
        self._is_final_pass = self._wants_final_pass = False

    def read(self, file: Path) -> None:
        """Read `file`, and once more if it canonicalizes names or has a `Match final`."""
        self._read(file, 0)
        self._final_name = self._canonical_name() or self.hostname.lower()
        if self._wants_final_pass or self.is_on("canonicalizehostname"):
            self._is_final_pass = True
            self._read(file, 0)

    def first(self, *keywords: str) -> Line | None:
        """The line that counts: for most settings, the first."""
        return next((line for line in self.lines if line.keyword in keywords), None)

    def words(self, keyword: str) -> list[str]:
        line = self.first(keyword)
        return line.words() if line else []

    def value(self, keyword: str, default: str = "") -> str:
        return next(iter(self.words(keyword)), default)

    def is_on(self, keyword: str) -> bool:
        return self.value(keyword).lower() in ("yes", "true", "always")

    def paths(self, keyword: str, *, every_line: bool = False) -> list[str]:
        """The files that a setting names, with `~`, tokens and variables filled in."""
        lines = [line for line in self.lines if line.keyword == keyword]
        paths = []
        for line in lines if every_line else lines[:1]:
            try:
                paths += [self._path(word) for word in line.words() if word.lower() != "none"]
            except KeyError as error:
                raise line.error(f"the environment variable {error} is not set") from None
        return list(dict.fromkeys(paths))

    @property
    def hostname(self) -> str:
        name = self.value("hostname")
        return self._final_name or _fill(name, {"h": self.alias}) or self.alias

    @property
    def user(self) -> str:
        return self._user or self.value("user") or _local_user()

    @property
    def port(self) -> int:
        line = self.first("port")
        if self._port or line is None:
            return self._port or 22
        text = self.value("port")
        with contextlib.suppress(OSError):
            port = int(text) if text.isdecimal() else socket.getservbyname(text, "tcp")
            if 0 < port < 65536:
                return port
        raise line.error(f"{text} is not a port")

    def proxy(self) -> tuple[str | None, str | None]:
        """The ProxyJump and the ProxyCommand. As in ssh, only the one set first counts."""
        # `ProxyJump none` rules out later jumps, but not a later command.
        no_jump = self.value("proxyjump").lower() == "none"
        line = self.first("proxycommand") if no_jump else self.first("proxyjump", "proxycommand")
        if line is None or line.text.lower().split()[:1] == ["none"]:
            return None, None
        if line.keyword == "proxyjump":
            return _fill(self.value("proxyjump"), self._tokens()), None
        return None, self.command(line.text)

    def command(self, text: str) -> str:
        """Fill in the tokens of a shell command. Its variables are left to the shell."""
        tokens = self._tokens()
        if sys.platform != "win32":
            tokens |= {token: shlex.quote(tokens[token]) for token in "hknr"}
        return _fill(text, tokens)

    def _path(self, word: str) -> str:
        tokens = self._tokens()

        def fill(found: re.Match[str]) -> str:
            return os.environ[found[2]] if found[2] else tokens.get(found[1], found[0])

        return os.path.expanduser(re.sub(r"%(.)|\$\{(.+?)\}", fill, word))

    def _tokens(self) -> dict[str, str]:
        here, jump = socket.gethostname(), self.value("proxyjump")
        last_jump = re.sub(r".*[,@]|^ssh://|:\d+$|[][]", "", "" if jump == "none" else jump)
        tokens = {
            "%": "%",
            "d": str(Path.home()),
            "h": self.hostname,
            "i": "0" if sys.platform == "win32" else str(os.getuid()),
            "j": last_jump,
            "k": self.value("hostkeyalias").lower() or self.alias,
            "L": here.partition(".")[0],
            "l": here,
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": _local_user(),
        }
        connection = "".join(tokens[token] for token in "lhprj").encode(errors="replace")
        return tokens | {"C": hashlib.sha1(connection, usedforsecurity=False).hexdigest()}

    def _read(self, file: Path, depth: int, may_apply: bool = True) -> None:
        """A file included in another host's block is read too: it may ask for a final pass."""
        if depth > _DEEPEST_INCLUDE:
            raise ValueError(f"{file} includes itself")
        applies = may_apply
        for number, text in enumerate(file.read_text("utf-8-sig", "replace").split("\n"), 1):
            if not (found := _LINE.match(text)):
                continue
            keyword = found[1].lower()
            if not applies and keyword not in ("host", "match", "include"):
                continue
            line = Line(keyword, found[2].rstrip(), file, number)
            if keyword == "host":
                name = self.hostname if self._is_final_pass else self.alias
                applies = may_apply and matches(line.words(), name)
            elif keyword == "match":
                applies = self._match(line, may_apply)
            elif keyword == "include":
                for included in self._included(line):
                    self._read(included, depth + 1, applies)
            else:
                if not keyword.endswith("command"):
                    # Refuses an open quote now, so that no later look-up can fail.
                    line.words()
                self.lines.append(line)

    def _included(self, line: Line) -> list[Path]:
        try:
            patterns = [self._path(word) for word in line.words()]
        except KeyError:
            return []
        folder = Path.home() / ".ssh"
        found = (sorted(glob.glob(pattern, root_dir=folder)) for pattern in patterns)
        return [folder / name for names in found for name in names if (folder / name).is_file()]

    def _match(self, line: Line, applies: bool) -> bool:
        words = line.words()
        while words:
            word, equals, argument = words.pop(0).partition("=")
            criterion, negated = word.lower().removeprefix("!"), word.startswith("!")
            self._wants_final_pass |= criterion == "final"
            if not equals and criterion not in ("all", "canonical", "final"):
                if not words:
                    raise line.error(f"Match {criterion} needs an argument")
                argument = words.pop(0)
            # Once the line cannot apply, no command of it is run.
            applies = applies and self._holds(line, criterion, argument) != negated
        return applies

    def _holds(self, line: Line, criterion: str, argument: str) -> bool:
        patterns = argument.split(",")
        match criterion:
            case "all":
                return True
            case "canonical" | "final":
                return self._is_final_pass
            case "exec":
                return self._succeeds(self.command(argument))
            case "host" | "originalhost":
                name = self.hostname if criterion == "host" else self.alias
                return matches(argument.lower().split(","), name.lower())
            case "user":
                return matches(patterns, self.user)
            case "localuser":
                return matches(patterns, _local_user())
            case "tagged":
                return matches(patterns, self.value("tag"))
            case "sessiontype":
                return matches(patterns, "exec")
            case "command" | "version":
                # We run many commands on one connection, and are no version of OpenSSH.
                return False
            case "localnetwork":
                try:
                    return _on_network(patterns)
                except ValueError as error:
                    raise line.error(error) from None
        raise line.error(f"Match {criterion} is not a known condition")

    def _canonical_name(self) -> str | None:
        host, always = self.hostname.lower(), self.value("canonicalizehostname") == "always"
        if not self.is_on("canonicalizehostname") or (any(self.proxy()) and not always):
            return None
        if ":" in host or host.count(".") > int(self.value("canonicalizemaxdots", "1")):
            return None
        for domain in self.words("canonicaldomains"):
            with contextlib.suppress(OSError):
                socket.getaddrinfo(f"{host}.{domain}", None)
                return f"{host}.{domain}"
        return None


def matches(patterns: Iterable[str], name: str) -> bool:
    """OpenSSH's pattern lists: `*` and `?` are wildcards, and a match after `!` rules out."""
    hits = [each for each in patterns if _fits(each.removeprefix("!"), name)]
    return bool(hits) and not any(hit.startswith("!") for hit in hits)


def _fits(pattern: str, name: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))


def _fill(text: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda found: (tokens | {"%": "%"}).get(found[1], found[0]), text)


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise ValueError("this process has no user name; set the variable USER") from None


def _on_network(networks: Iterable[str]) -> bool:
    subnets = [ipaddress.ip_network(network, strict=False) for network in networks]
    addresses = (each.ip for adapter in ifaddr.get_adapters() for each in adapter.ips)
    own = [ipaddress.ip_address(ip if isinstance(ip, str) else ip[0]) for ip in addresses]
    return any(address in subnet for address in own for subnet in subnets)
