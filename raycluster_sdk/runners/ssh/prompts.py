"""Answering what a host asks during one login: a password, a one-time code, or anything else."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable

from raycluster_sdk.config.model import AuthConfig
from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.ssh.keys import reveal

_ONE_TIME = re.compile(r"one[- ]?time|\b([th]?otp|oath|token|code)\b", re.IGNORECASE)


class Answers:
    """`known` is the password that last worked, and `refused` are those that did not.

    Attributes:
        password: The password that was given, if one was.
        gave_code: Whether something else was answered, which a later login cannot reuse.
        unanswered: A prompt to which there was no answer.
        error: The callback's failure.
    """

    def __init__(self, name: str, auth: AuthConfig, known: str | None, refused: set[str]) -> None:
        self._name, self._secret = name, auth.ssh_password
        self._known, self._refused = known, refused
        self._asked: set[str] = set()
        self.password: str | None = None
        self.gave_code = False
        self.unanswered = ""
        self.error: ConfigError | None = None

    async def to(self, prompt: str, preface: str) -> str | None:
        """Each question is answered once, since every wrong answer counts towards a lock-out."""
        says_password = "passw" in prompt.lower()
        is_password = says_password and not _ONE_TIME.search(prompt.replace(self._name, ""))
        question, secret = "" if is_password else prompt, self._secret
        if secret is None or question in self._asked:
            return None
        self._asked.add(question)
        if isinstance(secret, str) and not says_password:
            self.unanswered = prompt
            return None
        whole = f"{preface}\n{prompt}".lstrip()
        subjects = [self._name]
        if callable(secret) and _takes_prompt(secret):
            subjects.append(whole)
        elif not says_password:
            subjects = [f"{self._name}: {whole}"]
        try:
            answer = (is_password and self._known) or await reveal(
                secret, "ssh_password", *subjects
            )
        except ConfigError as error:
            self.error = error
            return None
        if not is_password:
            self.gave_code = True
        elif answer in self._refused:
            return None
        else:
            self.password = answer
        return answer


def _takes_prompt(callback: Callable[..., object]) -> bool:
    """Not every second parameter is meant for it: `lambda host, password=password: password`."""
    try:
        parameters = list(inspect.signature(callback).parameters.values())
    except ValueError:
        return False
    return any(
        each.kind <= each.POSITIONAL_OR_KEYWORD
        and (each.default is each.empty or each.name == "prompt")
        for each in parameters[1:2]
    )
