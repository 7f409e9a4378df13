"""Running a script that moves files, and the bash that puts arriving files in their place."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator

from raycluster_sdk.errors import CommandError
from raycluster_sdk.files.filesystem import RemoteFilesystem
from raycluster_sdk.model.requests import Sink
from raycluster_sdk.model.tree import PARTIAL
from raycluster_sdk.runners.script import ERROR_TAIL, stream_script
from raycluster_sdk.runners.streams import Buffer, chunks

# The last member of an archive that is sent to a node: tar takes some cut streams for whole ones.
LAST_MEMBER = PARTIAL + "end"
_DISK_FULL = (b"No space left on device", b"Disk quota exceeded")

_STRICT = r"""
set -eu -o pipefail
export LC_ALL=C
unset CDPATH GLOBIGNORE POSIXLY_CORRECT TAR_OPTIONS
# Only now, since unsetting GLOBIGNORE turns dotglob off.
shopt -s dotglob nullglob
fail() { printf '%s\n' "$1" >&2; exit 1; }
"""

# Files are unpacked into a stage inside their target and then renamed, so none is ever seen half
# written, and a transfer that fails leaves the old ones.
PLACING = r"""
stages=() unlocked=() unlocked_modes=()
trap 'trap "" HUP PIPE TERM; set +e; drop_stages 2>/dev/null' EXIT
trap 'exit 1' HUP PIPE TERM

is_folder() { [[ -d $1 && ! -L $1 ]]; }

# Opens a read-only folder of ours until `relock`.
unlock() {
  [[ -O $1 ]] && ! [[ -w $1 && -x $1 ]] || return 0
  unlocked_modes+=("$(stat -Lc %a -- "$1")") unlocked+=("$1")
  chmod u+rwx -- "$1"
}
relock() {
  local i
  for ((i = ${#unlocked[@]} - 1; i >= 0; i--)); do
    [[ ! -d ${unlocked[i]} ]] || chmod "${unlocked_modes[i]}" -- "${unlocked[i]}"
  done
  unlocked=() unlocked_modes=()
}

# Takes turns with other nodes that share a folder, where its file system has locks for folders.
hold() { { exec 8<"$1" && flock -w 120 8; } 2>/dev/null || :; }
release() { relock; exec 8<&-; }

# make_folder PATH [MODE]. A read-only parent is opened only if `nested` says that it is ours.
make_folder() {
  [[ ! -d $1 ]] || return 0
  local parent=${1%/*}
  make_folder "${parent:=/}"
  [[ -z ${nested-} ]] || unlock "$parent"
  mkdir -p ${2:+-m "$2"} -- "$1"
  [[ -z $owner ]] || chown -- "$owner" "$1"
}

# Sets `root`, the folder that receives, and `name`: a single file's name there, else empty.
# locate TARGET FILE_NAME INTO
locate() {
  root=$1 name=$2
  if [[ $name && ! $3 && ! -d $root ]]; then name=${1##*/} root=${1%/*}; fi
  root=${root:-/}
}

make_stage() {
  stages+=("$1")
  mkdir -m 700 -- "$1" "$1/new"
}
drop_stages() {
  local stage
  for stage in "${stages[@]}"; do
    [[ -d $stage ]] || continue
    unlock "${stage%/*}/"
    rm -rf -- "$stage" 2>/dev/null || { chmod -R u+rwx -- "$stage" && rm -rf -- "$stage"; }
  done
  stages=()
  relock
}

unpack() {
  local ownership=--no-same-owner
  [[ -z $owner ]] || ownership=--same-owner
  tar -xpf - -b 256 --numeric-owner "$ownership" --warning=no-timestamp "$@"
}

# Moves what folder $1 holds into folder $2. Whole new folders take one rename.
merge() {
  local path there batch tries
  unlock "$2"
  # Another host may make the same folder between our look and our move.
  for tries in 2 1 0; do
    batch=()
    for path in "$1"/*; do
      there=$2/${path##*/}
      if [[ -d $there && ! -L $there ]]; then
        if is_folder "$path"; then merge "$path" "$there"; continue; fi
        find "$there" -depth -type d -empty -delete 2>/dev/null || :
        [[ ! -d $there ]] || fail "$there is to become a file, but is a folder with files that \
were not copied there. Move them away and try again."
      elif [[ -d $path && ! -L $path ]] && [[ -e $there || -L $there ]]; then
        rm -f -- "$there" 2>/dev/null || :
      fi
      batch+=("$path")
    done
    ((${#batch[@]})) || return 0
    if ((tries)); then
      printf '%s\0' "${batch[@]}" | xargs -0 mv -f -t "$2" -- 2>/dev/null && return
    else
      printf '%s\0' "${batch[@]}" | xargs -0 mv -f -t "$2" --
    fi
  done
}

# Sets the modes and times of a stage's folders aside, so that read-only ones can be moved.
open_stage() {
  find "$1/new" -mindepth 1 -type d -printf './%P\0' |
    tar -cf "$1/folders" -C "$1/new" --numeric-owner --no-recursion --null -T -
  find "$1/new" -type d ! -perm -700 -exec chmod u+rwx {} +
}
# place STAGE ROOT
place() {
  merge "$1/new" "$2"
  relock
  unpack -C "$2" <"$1/folders"
}
"""


class Reply:
    """A sink for a script that answers before it reads on. An answer ends with the record `end`."""

    def __init__(self) -> None:
        self._data = bytearray(b"\0")
        self._complete = asyncio.Event()

    async def __call__(self, chunk: bytes) -> None:
        self._data += chunk
        if self._data.endswith(b"\0end\0"):
            self._complete.set()

    @property
    def complete(self) -> bool:
        return self._complete.is_set()

    def starts_with(self, record: bytes) -> bool:
        return self._data.startswith(record, 1)

    async def wait(self) -> bytes:
        """Return the records before the last, each ending in a NUL."""
        await self._complete.wait()
        return bytes(self._data[1 : -len(b"end\0")])


def assign(**values: object) -> str:
    """Bash that sets variables to exactly these texts."""
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def partial_name(tag: str = "") -> str:
    return PARTIAL + tag + secrets.token_hex(6)


async def run_transfer(
    filesystem: RemoteFilesystem,
    step: str,
    paths: str,
    script: str,
    stdout: Sink,
    stdin: AsyncGenerator[bytes] | None = None,
) -> None:
    """Run `script` to its end, or raise `CommandError` for `step` on `paths`."""
    stderr = Buffer(ERROR_TAIL)

    def disk_is_full() -> bool:
        return any(message in stderr.data for message in _DISK_FULL)

    async def source() -> AsyncIterator[bytes]:
        async for chunk in stdin or chunks():
            if disk_is_full():
                return  # tar would go on through the whole stream.
            yield chunk

    script = _STRICT + assign(owner=filesystem.owner or "") + script
    async with contextlib.AsyncExitStack() as stack:
        if stdin is not None:
            stack.push_async_callback(stdin.aclose)
        status = await stream_script(
            filesystem.runner, filesystem.node, script, stdout, stderr, source()
        )
    if status != 0:
        output = "\n".join(stderr.text().splitlines()[-12:])
        if disk_is_full():
            output += "\nNo space left: the disk is full. Free some space on it and try again."
        raise CommandError(filesystem.node, step, paths, status, output)
