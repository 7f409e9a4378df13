"""Imports asyncssh without the warnings about old algorithms that it causes in `cryptography`."""

import contextlib
import importlib
import warnings

# Not `catch_warnings`: this runs in a thread, and would undo what other threads set meanwhile.
warnings.filterwarnings("ignore", module=r"asyncssh\.")
_filter = warnings.filters[0]
try:
    importlib.import_module("asyncssh")
finally:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(_filter)  # type: ignore[attr-defined]
