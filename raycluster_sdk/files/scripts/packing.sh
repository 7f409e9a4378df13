# Writing files to standard output as a tar stream. Needs `partial` and `path`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

list() {
  find . -mindepth 1 -ignore_readdir_race -name "$partial*" -prune -o \
    \( -type f -o -type d -o -type l \) "$@"
}
# A log that grows while it is read is no failure, but tar pads a file that shrinks.
pack() {
  local said status=0
  { said=$(tar -cf - -b 256 --format=gnu --numeric-owner --hard-dereference \
    ${owner_there:+--owner=":${owner_there%:*}" --group=":${owner_there#*:}"} \
    --warning=no-file-changed "$@" 2>&1 >&3) || status=$?; } 3>&1
  ((status < 2)) && [[ $said != *shrank* ]] || fail "$said"
}
pack_listed() { pack --no-recursion --null -T -; }
pack_file() { pack -h --transform 's|.*|./file|' -P --no-unquote -- "$path"; }
