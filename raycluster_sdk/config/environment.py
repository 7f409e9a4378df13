"""The check of the `env` argument of `run` and `submit`."""

from __future__ import annotations

from collections.abc import Mapping

from raycluster_sdk.config import scalars
from raycluster_sdk.config.findings import Finding, Invalid
from raycluster_sdk.config.rules import check_variables
from raycluster_sdk.config.sizes import large_environment, long_as_json
from raycluster_sdk.errors import ConfigError


def checked_env(
    env: object, *, base: Mapping[str, object] | None = None, for_job: bool = False
) -> dict[str, str]:
    """A copy of a caller's variables, once they are known to be fit for a process.

    Args:
        env: A mapping of names to text, or None.
        base: The variables that the process gets anyway, which count towards the total size.
        for_job: The variables go into a job's runtime environment. Ray passes that on as one
            argument, and takes names that a shell would not.

    Raises:
        ConfigError: Lists every problem, and shows no value.
    """
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise ConfigError(f"env must be a mapping of names to text, not {scalars.describe(env)}")
    checked, faults = {}, []
    for name, value in env.items():
        try:
            if not isinstance(name, str):
                raise Invalid(f"a variable's name must be a string, not {scalars.describe(name)}")
            if not isinstance(value, str):
                raise Invalid(f"the value must be a string, not {scalars.describe(value)}")
            checked[scalars.text(name)] = scalars.text(value)
        except Invalid as invalid:
            faults += [each.under(str(name)) for each in invalid.findings]
    if for_job:
        unfit = (name for name in checked if not name or "=" in name)
        faults += [Finding((name,), "a name cannot be empty or hold =") for name in unfit]
        totals = long_as_json(checked)
    else:
        faults += check_variables(checked)
        totals = large_environment(checked, base)
    faults += [Finding((), message) for message in totals]
    if faults:
        raise ConfigError(fault.under("env").problem() for fault in faults)
    return checked
