"""`docker run` flags, read as a shell would and translated for the Engine API. No I/O."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from raycluster_sdk.config.run_options.flags import (
    ALIASES,
    FILE_FLAGS,
    FIRST_ENDPOINT,
    FLAGS,
    NETWORKS,
    REFUSED,
    Surroundings,
    file_named,
)
from raycluster_sdk.config.run_options.merge import Body, merge_bodies, merge_into
from raycluster_sdk.config.run_options.words import Word, split_words
from raycluster_sdk.config.textfile import NOT_UTF_8, UNDECODED
from raycluster_sdk.errors import ConfigError, Problem

_MASK = "***"
_LONG_FLAG = re.compile(r"(--[A-Za-z0-9][A-Za-z0-9_-]*)(?:=(.*))?", re.DOTALL)
_SECRET_KEY = re.compile(
    r"(pass|pwd|secret|token|key|credential|auth|cookie|signature)[\w.-]{0,40}[=:](?!/).*",
    re.IGNORECASE | re.DOTALL,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/]*@")


@attrs.frozen(repr=False)
class _Option:
    """`flag` is as written. Without one, `value` is a word that only the host can make sense of."""

    flag: str
    value: str | None = None
    expands: bool = False
    problem: str | None = None

    @property
    def name(self) -> str:
        return ALIASES.get(self.flag, self.flag)

    @property
    def file(self) -> str | None:
        return None if self.value is None else file_named(self.name, self.value)


def check_run_options(items: Iterable[str]) -> list[str]:
    """What is wrong with the options, as far as can be told without the host."""
    try:
        options = list(_options(split_words(items)))
    except ConfigError as error:
        return [str(error)]
    known = [each for each in options if each.problem or not (each.expands or each.file)]
    return _build(known, Surroundings({}, {}, "/"))[1]


def translate(
    words: Sequence[str], *, files: Mapping[str, str], environ: Mapping[str, str], cwd: str
) -> Body:
    """The create body for words that are already expanded.

    `files` holds the text of each path that `files_read` names. A bare `-e NAME` takes its value
    from `environ`, and relative sources of mounts start from `cwd`.
    """
    options = list(_options(Word(word, word) for word in words))
    body, problems = _build(options, Surroundings(files, environ, cwd))
    networks, first_endpoint = body.pop(NETWORKS, []), body.pop(FIRST_ENDPOINT, {})
    if first_endpoint and not networks:
        problems.append("--ip, --ip6 and --network-alias need a --network; add one")
    if problems:
        raise ConfigError(Problem(problem, "docker.run_options") for problem in problems)
    if networks:
        first = networks[0][0]
        endpoints = merge_bodies(
            *({name: each} for name, each in networks), {first: first_endpoint}
        )
        merge_into(body, {"HostConfig": {"NetworkMode": first}})
        if endpoints != {first: {}}:
            body["NetworkingConfig"] = {"EndpointsConfig": endpoints}
    return body


def files_read(words: Sequence[str]) -> list[str]:
    """The host's files that expanded words name: variables, labels and seccomp profiles."""
    options = _options(Word(word, word) for word in words)
    return list(dict.fromkeys(option.file for option in options if option.file))


def reads_host(words: Sequence[Word]) -> bool:
    """Whether the translation depends on the host's shell, variables, files or directory."""
    return any(word.expands for word in words) or any(map(_needs_host, _options(words)))


def portable_body(items: Iterable[str]) -> tuple[Body, list[str]]:
    """The create body of the options that mean the same on any host, and the other flags."""
    kept, others = [], []
    for option in _options(split_words(items)):
        if _needs_host(option):
            others.append(option.flag or "a variable")
        else:
            kept.append(option)
    return _build(kept, Surroundings({}, {}, "/"))[0], others


def variables_in(items: Iterable[str]) -> dict[str, str]:
    """The variables that `-e` sets to a value which is known without the host."""
    try:
        options = list(_options(split_words(items)))
    except ConfigError:
        return {}
    texts = (each.value or "" for each in options if each.name == "--env" and not each.expands)
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


def describe_run_options(items: Iterable[str]) -> str:
    """One line for people, without the values of variables or other likely secrets."""
    try:
        options = list(_options(split_words(items)))
    except ConfigError:
        return _MASK
    parts = []
    for option in options:
        if option.flag and option.value is None:
            parts.append(option.flag)
        elif option.name in FLAGS and FLAGS[option.name].is_switch:
            parts.append(f"{option.flag}={_shown(option)}")
        else:
            parts += filter(None, (option.flag, _shown(option)))
    return " ".join(parts)


def _needs_host(option: _Option) -> bool:
    inherits = option.name == "--env" and "=" not in (option.value or "")
    if option.expands or option.file or inherits:
        return True
    return _build([option], Surroundings({}, {}, "/a/a")) != _build(
        [option], Surroundings({}, {}, "/b")
    )


def _shown(option: _Option) -> str:
    text = option.value or ""
    # A value that looks like a flag was probably meant as one, and may be `--env=...`.
    if option.problem or re.match("-[^0-9]", text):
        return _MASK
    if option.name in ("--env", "--health-cmd", "") or re.search(r"\$[({]|`", text):
        name, equals, _ = text.partition("=")
        if option.name in ("--env", "--health-cmd") and not re.fullmatch(r"[\w.${}-]+", name):
            return _MASK
        text = f"{name}={_MASK}" if equals else text
    text = _SECRET_KEY.sub(lambda found: re.split("(?<=[=:])", found[0])[0] + _MASK, text)
    text = _URL_LOGIN.sub(f"{_MASK}@", text)
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return shlex.quote(text) if not option.expands and (" " in text or not text) else text


def _options(words: Iterable[Word]) -> Iterator[_Option]:
    """Pairs flags with their values, as Docker's flag parser does."""
    rest = iter(words)
    last, may_be_value = "", False
    for word in rest:
        flags = _flags_in(word)
        if not flags and not word.expands:
            place = f"after {last}" if last else "at the start"
            problem = (
                f"a word {place} belongs to no flag; quote a value that has spaces, "
                "and name the image in docker.image"
            )
            yield _Option("", _MASK, may_be_value, None if may_be_value else problem)
            continue
        may_be_value = not flags
        if not flags:
            yield _Option("", word.text, expands=True)
        for flag, value in flags:
            last, name = flag, ALIASES.get(flag, flag)
            if name not in FLAGS:
                may_be_value = True
                yield _Option(flag, value, problem=_unknown(flag))
            elif value is not None or FLAGS[name].is_switch:
                yield _Option(flag, value, word.expands and value is not None)
            elif following := next(rest, None):
                yield _Option(flag, following.text, following.expands)
            else:
                yield _Option(flag, problem=f"{flag} has no value; it takes {FLAGS[name].takes}")


def _flags_in(word: Word) -> list[tuple[str, str | None]]:
    if long := _LONG_FLAG.fullmatch(word.text):
        return [(long[1], long[2])]
    flags: list[tuple[str, str | None]] = []
    text = word.text
    while re.match("-[A-Za-z]", text):
        flag, rest = text[:2], text[2:]
        if not rest or rest[0] == "=" or flag not in ALIASES or not FLAGS[ALIASES[flag]].is_switch:
            return [*flags, (flag, rest.removeprefix("=") if rest else None)]
        flags.append((flag, None))
        text = f"-{rest}"
    return []


def _unknown(flag: str) -> str:
    if flag in REFUSED:
        return f"{flag} cannot be a run option; {REFUSED[flag]}"
    close = difflib.get_close_matches(flag, FLAGS, n=1, cutoff=0.85)
    guess = f" (did you mean {close[0]}?)" if close else ""
    return (
        f"{flag} is not a flag that can be translated for the Engine API{guess}; "
        "set the API's own field under docker.engine_options instead"
    )


def _undecoded_line(text: str) -> int | None:
    lines = enumerate(text.split("\n"), 1)
    return next((n for n, x in lines if UNDECODED in x and not x.lstrip().startswith("#")), None)


def _build(options: Sequence[_Option], host: Surroundings) -> tuple[Body, list[str]]:
    body: Body = {}
    problems = []
    # Wherever they stand, variables and labels from files lose to those given directly.
    for option in sorted(options, key=lambda each: each.name not in FILE_FLAGS):
        if option.problem:
            problems.append(option.problem)
        elif option.file is not None and option.file not in host.files:
            problems.append(f"{option.flag} {_shown(option)}: no such readable file on the host")
        elif option.file is not None and (line := _undecoded_line(host.files[option.file])):
            problems.append(f"{option.flag} {_shown(option)}: line {line} {NOT_UTF_8}")
        elif flag := FLAGS.get(option.name):
            try:
                merge_into(body, flag.build("true" if option.value is None else option.value, host))
            except (ValueError, RecursionError):
                problems.append(f"{option.flag} takes {flag.takes}, not {_shown(option)}")
    return body, list(dict.fromkeys(problems))
