# Writing files to standard output as a tar stream. Needs `partial` and `path`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

list() {
  find . -mindepth 1 -ignore_readdir_race -name "$partial*" -prune -o \
    \( -type f -o -type d -o -type l \) "$@"
}
# A file that only grows is cut at the length that it had. One that is rewritten fails the copy:
# tar pads it if it shrinks, and otherwise `before` tells. That has the files of over one block.
pack() {
  local said status=0 each inode size changed name now
  { said=$(tar -cf - -b 256 --format=gnu --numeric-owner --hard-dereference \
    ${owner_there:+--owner=":${owner_there%:*}" --group=":${owner_there#*:}"} \
    "$@" 2>&1 >&3) || status=$?; } 3>&1
  ((status < 2)) && [[ $said != *shrank* ]] || fail "$said"
  ((status)) || return 0
  for each in "${before[@]}"; do
    read -r inode size changed _ <<<"$each"
    name=${each#* * * }
    read -ra now < <(find -H "$name" -maxdepth 0 -printf '%i %s %C@\n' 2>/dev/null) || continue
    [[ ${now[0]} != "$inode" || ${now[2]} == "$changed" ]] || ((now[1] > size)) ||
      fail "$name was rewritten while it was read, and was not copied. Try again once it is written."
  done
}
note_sizes() {
  mapfile -d '' before < <(find -H "$1" -type f -size +128k -printf '%i %s %C@ %p\0' 2>/dev/null)
}
pack_listed() { note_sizes .; pack --no-recursion --null -T -; }
pack_file() { note_sizes "$path"; pack -h --transform 's|.*|./file|' -P --no-unquote -- "$path"; }
