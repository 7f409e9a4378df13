"""What a node remembers of its mounts, and the scripts that check it against the files.

`$state/files/format` holds the version. Beside it each mount has a folder:

    mount         the target as configured, its folder, and that folder without symlinks
    made          present if we made that folder
    owned         the names that we put there, and may delete
    held/names    the names to watch
    held/facts    their kinds, modes and hashes (see `tree.describe`) ...
    held/stamps   ... for as long as their stat data is this
    held/sum      a checksum of these three
    held/digest   the digest of the tree; empty while a sync is unfinished
    held/listing  a digest of `names` as a sync left them; a seal drops it

Lists are sorted records that end in a NUL, so `comm` does the set arithmetic, and any file name is
safe. A name starts with `./`, at the first slash of its record.
"""

from __future__ import annotations

import base64
import binascii

from raycluster_sdk.errors import FormatError
from raycluster_sdk.files.local import readable
from raycluster_sdk.model.tree import MountState

FORMAT = 1

READING = (
    rf"""
export LC_ALL=C
unset CDPATH POSIXLY_CORRECT
ledger=$state/files format={FORMAT}
"""
    + r"""
is_newer() {
  local found=
  { read -r found <"$ledger/format"; } 2>/dev/null || :
  [[ $found =~ ^[1-9][0-9]{0,8}$ ]] && ((found > format))
}
read_mount() {
  { IFS= read -rd '' target && IFS= read -rd '' folder && IFS= read -rd '' real; } \
    2>/dev/null <"$1/mount"
}
checksum() { cd -- "$1" && exec cksum names facts stamps; }
is_sound() {
  local sum=
  { read -rd '' sum <"$1/sum" || :; [[ $sum && $(checksum "$1") == "$sum" ]]; } 2>/dev/null
}

# These filters take names in the current folder. Missing files are left out.
names() { sed -z 's|^[^/]*|.|; s|//.*||' | sort -zu; }
# Under pipefail, `missing` then says whether any was left out.
stamps() {
  missing=
  xargs -0r stat --printf '%u:%g %f %i %.9Z %Y %s %n\0' 2>/dev/null | sort -z ||
    { ((!PIPESTATUS[1])) && missing=1; }
}
shapes() {
  xargs -0r sh -c 'exec find "$@" -maxdepth 0 -type f -printf "F%m %s %p\0" \
    -o -type d -printf "D%m %p\0" -o -printf "L %p//%l\0"' find 2>/dev/null |
    sort -z || ((!PIPESTATUS[1]))
}
sums() {
  { xargs -0r sha256sum 2>/dev/null || :; } | tr '\n' '\0' |
    sed -z '/^\\/ { s///; s|\\\\|//b|g; s|\\n|\n|g; s|\\r|\r|g; s|//b|\\|g; }' | sort -z
}
# Passes the names that agree with the facts in $1. Only files of the right size are read.
matching() {
  local alike
  mapfile -d '' alike < <(shapes | comm -z12 - "$1")
  ((${#alike[@]})) || return 0
  {
    printf '%s\0' "${alike[@]}" | sed -z '/^F/d'
    printf '%s\0' "${alike[@]}" | sed -z '/^F/!d' | names | sums | comm -z12 - "$1"
  } | names
}
"""
)

WRITING = r"""
lock_ledger() {
  exec 9>>"$ledger/lock"
  # Any other failure means that this file system has no locks.
  flock -w 600 -E 99 9 2>/dev/null || (($? != 99)) ||
    { echo "an earlier copy on this node still holds $ledger/lock" >&2; exit 1; }
}
# Makes folder $2 what the mount $1 holds. Cut in the middle, the mount is unfinished.
record() {
  (checksum "$2") >"$2/sum"
  [[ ! -e $1/held ]] || mv -T -- "$1/held" "$2.old"
  mv -T -- "$2" "$1/held"
}
"""

_CHECK = r"""
drifted() {
  local moved
  cd -- "$folder" 2>/dev/null || { [[ -e $1/absent ]] || printf '.\0'; return; }
  mapfile -d '' moved < <(stamps <"$1/names" | comm -z13 - "$1/stamps")
  ((${#moved[@]})) || return 0
  mapfile -d '' moved < <(printf '%s\0' "${moved[@]}" | names)
  printf '%s\0' "${moved[@]}" | matching "$1/facts" |
    comm -z13 - <(printf '%s\0' "${moved[@]}") | head -zn 10
}
if is_newer; then echo newer; else
  for mount in "$ledger"/mount-*; do
    read_mount "$mount" || continue
    digest=
    if is_sound "$mount/held"; then read -r digest <"$mount/held/digest"; fi
    { printf '%s\0' "$target" "$digest"; [[ -z $digest ]] || drifted "$mount/held"; } | base64 -w0
    echo
  done 2>/dev/null
fi
"""

_SEAL = r"""
seal() {
  local held=$1/held new=$2 name fact
  local -A moved=()
  mkdir -- "$new"
  if cd -- "$folder" 2>/dev/null; then stamps <"$held/names"; else : >"$new/absent"; fi \
    >"$new/stamps"
  comm -z23 "$held/stamps" "$new/stamps" | names >"$new.moved"
  [[ -s $new.moved || -e $new/absent ]] || return 0
  while IFS= read -rd '' name; do moved[$name]=1; done <"$new.moved"
  names <"$new/stamps" >"$new/names"
  comm -z12 "$new.moved" "$new/names" | shapes >"$new.shapes"
  {
    while IFS= read -rd '' fact; do
      name=./${fact#*/}
      [[ ${moved[${name%%//*}]-} ]] || printf '%s\0' "$fact"
    done <"$held/facts"
    cat -- "$new.shapes"
    sed -z '/^F/!d' "$new.shapes" | names | sums
  } | sort -z >"$new/facts"
  cp -- "$held/digest" "$new/digest"
  record "$1" "$new"
}
if ! is_newer; then
  lock_ledger
  work=$(mktemp -d "$ledger/work-XXXXXXXX")
  trap 'rm -rf -- "$work"' EXIT
  for mount in "$ledger"/mount-*; do
    if read_mount "$mount" && is_sound "$mount/held"; then seal "$mount" "$work/${mount##*/}"; fi
  done
fi
"""


def _fragment(options: str, body: str) -> str:
    # A shell of its own keeps the host script's options, traps and input out of it.
    return f"if [[ -d $state/files ]]; then (\n{options}\n{body}) </dev/null; fi\n"


# Both expect `$state`. The check prints lines of ASCII, and writes nothing.
CHECK_SCRIPT = _fragment("set +euf +o pipefail", READING + _CHECK)
SEAL_SCRIPT = _fragment("set -eu +f -o pipefail", READING + WRITING + _SEAL)


def newer_format() -> FormatError:
    return FormatError(
        "a node's record of its file mounts comes from a newer release of raycluster_sdk; "
        "upgrade this one"
    )


def parse_check(output: bytes) -> dict[str, MountState]:
    """Read the output of `CHECK_SCRIPT`. A mount whose record is damaged counts as not synced."""
    states = {}
    for line in output.split():
        if line == b"newer":
            raise newer_format()
        try:
            target, digest, *names, _ = base64.b64decode(line, validate=True).split(b"\0")
        except (binascii.Error, ValueError):
            continue
        drifted = tuple(readable(name.removeprefix(b"./")) for name in names)
        state = MountState(readable(digest) or None, drifted)
        states[target.decode(errors="surrogateescape")] = state
    return states
