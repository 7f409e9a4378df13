# Sets aside what jobs wrote in the `packages`, Ray's unpacked copies of their working_dir. No Ray
# of ours may run there. Needs keeping.sh.
# It does not count on `set -e`, which a caller's `||` turns off.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

target=working_dir count=0
work=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d) || exit
trap 'rm -rf -- "$work"' EXIT

# Sets `skip` to find's words for what tools make again, such as the .venv of `uv run`.
note_caches() {
  local folder
  skip=(-path '*/__pycache__/*.pyc')
  while IFS= read -rd '' folder; do
    skip+=(-o -samefile "$folder")
  done < <(find . -mindepth 2 -name CACHEDIR.TAG -printf '%h\0')
  skip=(\( "${skip[@]}" \) -prune -o)
}

# Prints the time at which Ray had unpacked the current folder. Ray writes without a pause, and then
# needs longer than that to start the job. Where this is in doubt the time is too early, so that
# too much is kept.
unpacked_at() {
  local time last=0
  time=$(stat -c %.9W .)
  # Some disks keep no birth time. Ray's lock is as good, unless Ray has taken it again since.
  if [[ $time != [1-9]* ]]; then
    time=$(stat -c %.9Z -- "$package.zip.lock")
    [[ $(find . -printf '%C@\n' | sort -n | sed -n 1p) < $time ]] && time=0
  fi
  [[ $time =~ ^[1-9][0-9]*\.[0-9]{9}$ ]] && last=${time/./}
  while read -r time; do
    time=${time%.*}${time: -10:9}
    ((time - last < 200000000)) || break
    ((time < last)) || last=$time
  done < <(find . "${skip[@]}" -printf '%C@\n' | sort -n)
  # On a disk that counts whole seconds, a job may have written in the same one.
  ((last == 0 || last % 1000000000)) || last=$((last - 1))
  printf '@%d.%09d' $((last / 1000000000)) $((last % 1000000000))
} 2>/dev/null

for package in "${packages[@]}"; do
  cd -- "$package" || exit
  note_caches
  # By the change time, since a job may copy or move a file with its old time. Like `rm`, this
  # passes over a folder that it may not read.
  { find . "${skip[@]}" \( -type f -o -type l \) -newerct "$(unpacked_at)" \
    -printf '%i:%s:%T@ %p\0' || :; } | sort -z >"$work/written" || exit
  # The list beside the package has what was set aside before.
  { cat -- "$package.kept" 2>/dev/null || :; } | comm -z13 - "$work/written" |
    cut -zd ' ' -f 2- >"$work/new" || exit
  [[ -s $work/new ]] || continue
  # A saved script runs many times.
  round=$(date -u +%Y%m%d-%H%M%S)-${work##*.}$((++count))
  set_aside "$work/new" "/$target" || exit
  cp -- "$work/written" "$package.kept" || :
done
