# Reading a stream that compression.py has framed.

unset GZIP
say_if_gzip() { if type -P gzip >/dev/null; then printf 'gzip\0'; else printf 'plain\0'; fi; }

# Copies the stream to standard output. The trial waits in file $1, so that the answer on
# descriptor 7 tells the speed of the link, and not that of gzip or of the disk.
inflate() {
  local form size
  read -r form size || return 0
  if [[ $form == trial ]]; then
    head -c "$size" >"$1" || return
    printf 'end\0' >&7
    gzip -d <"$1" && rm -- "$1" || return
    read -r form || return 0
  fi
  if [[ $form == gzip ]]; then gzip -d; else cat; fi
}
