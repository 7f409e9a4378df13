"""Where files go."""

from __future__ import annotations

import posixpath

import attrs

from raycluster_sdk.errors import ConfigError
from raycluster_sdk.runners.protocol import CommandRunner


@attrs.frozen
class RemoteFilesystem:
    """A node's file system. With `owner` ("uid:gid") the runner is root, and writes for them."""

    runner: CommandRunner
    node: str
    home: str
    owner: str | None = None

    def resolve(self, path: str) -> str:
        """Make a remote path absolute: `~` and relative paths start from `home`."""
        if not path or "\0" in path:
            raise ConfigError(f"{path!r} is not a path on {self.node}; the home folder is `~`")
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        elif path.startswith("~"):
            raise ConfigError(
                f"{path}: another user's `~` is not expanded on {self.node}; write the full path"
            )
        return "/" + posixpath.normpath(posixpath.join(self.home, path)).lstrip("/")
