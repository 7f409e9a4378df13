# In a container: whether path $1 lies in something that is mounted there on purpose. The
# container's own layer and its anonymous volumes are deleted with it.
is_lasting() {
  local path root point found='' longest=1 _
  path=$(realpath -m -- "$1")
  while read -r _ _ _ root point _; do
    printf -v point %b "${point//\\/\\0}"
    [[ $point != / && $path/ == "$point"/* && ${#point} -ge $longest ]] || continue
    longest=${#point} found=1
    [[ ! $root =~ /[0-9a-f]{64}/_data$ ]] || found=
  done </proc/self/mountinfo
  [[ $found ]]
}
