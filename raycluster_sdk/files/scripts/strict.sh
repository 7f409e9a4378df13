# Starts every script that moves files.

set -eu -o pipefail
export LC_ALL=C
unset CDPATH GLOBIGNORE POSIXLY_CORRECT TAR_OPTIONS
# Only now, since unsetting GLOBIGNORE turns dotglob off.
shopt -s dotglob nullglob
fail() { printf '%s\n' "$1" >&2; exit 1; }
