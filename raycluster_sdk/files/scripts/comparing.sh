# Comparing a mount's folder with its source. A sync and its preview share this, so that they agree.
# Needs lasting.sh, `work`, `sources`, and `use N` to set the variables of mount N. Writes only in
# `work`.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2094,SC2016  # A list is read twice, and `sh -c` expands its own text.

# Prints a line of the words in $@, and of the input in base64.
say() { printf '%s ' "$@"; base64 -w0; echo; }
select_mount() { use "$1"; mount=$ledger/$key new=$work/$1; }

# Reads the mount's list $1 in a form of lists.py. Fails if the client has to send it plain.
read_list() {
  local form size more sum list=$new/$1
  read -r form size more sum || fail "the list of files was cut short"
  case $form in
  plain) head -c "$size" >"$list" || exit ;;
  gzip) head -c "$size" | gzip -d >"$list" ;;
  patch)
    head -c "$size" >"$new.leaving"
    head -c "$more" >"$new.joining"
    comm -z23 "$mount/held/$1" "$new.leaving" | sort -zmu - "$new.joining" >"$list" &&
      [[ $(sha256sum <"$list") == "$sum "* ]]
    ;;
  esac
}
read_lists() {
  mkdir -- "$new"
  if ! { read_list facts && read_list names; }; then printf 'again\0end\0'; exit 0; fi
}

# The lists of a single file are made here, because only the node knows the name that it gets.
describe_file() {
  printf '%s./%s\0' "$file_shape" "$name" "$file_sum" "$name" | sort -z >"$new/facts"
  printf './%s\0' "$name" >"$new/names"
}

# Lists in $new.needed the names in the current folder that differ from the source. Prints the
# single file's name, those names, and the stamps of those and of all that moved since the last sync.
compare() {
  local facts=/dev/null stamps=/dev/null present=(./*)
  if is_sound "$mount/held"; then facts=$mount/held/facts stamps=$mount/held/stamps; fi
  : >"$new.stamps"; : >"$new.moved"; : >"$new.right"
  if ((${#present[@]} == 0)); then
    cat -- "$new/names"
  elif [[ $undrifted && $facts != /dev/null ]] && keeps_every_name; then
    cat -- "$stamps" >"$new.stamps"
    comm -z23 "$new/facts" "$facts" | names
  else
    stamps <"$new/names" >"$new.stamps"
    comm -z23 "$new.stamps" "$stamps" >"$new.moved"
    if [[ -s $new.moved ]]; then names <"$new.moved" | matching "$new/facts" >"$new.right"; fi
    { comm -z23 "$new/facts" "$facts"; comm -z3 "$new.stamps" "$stamps"; } | names |
      comm -z12 - "$new/names" | comm -z23 - "$new.right"
  fi >"$new.needed"
  [[ -z $owner ]] || sed -z "/^$owner /d" "$new.stamps" | names >>"$new.needed"
  printf './%s\0' "$name"
  cat -- "$new.needed" "$new.moved"
  if [[ -s $new.needed && -s $new.stamps ]]; then stamps <"$new.needed"; fi
  if [[ -s $new.right && $facts != /dev/null ]]; then
    # A host that shares the folder may have updated these. Our copies have times in whole seconds.
    comm -z12 "$new.right" "$mount/held/names" |
      { xargs -0r stat --printf '%.9Y %n\0' 2>/dev/null || :; } |
      sed -zn 's/^[0-9]*\.000000000 /copy/p'
  fi
}
keeps_every_name() {
  [[ ! -e $new.same-names ]] || return 0
  comm -z23 "$mount/held/names" "$new/names" >"$new.dropped" && [[ ! -s $new.dropped ]]
}

# Prints list $2 of mount $1, joined with those of the cluster's nodes that share the current folder.
# That is certain only where the folder is on the same file system as their ledgers.
cluster_list() {
  local other lists=()
  for other in "${state%/*}"/*/files/"${1##*/}"; do
    [[ $other != "$1" && -s $other/$2 ]] || continue
    if is_recorded_at "$other" "${PWD%/}"; then lists+=("$other/$2"); fi
  done
  {
    cat -- "$1/$2" || :
    if ((${#lists[@]})) && [[ $(stat -c %d .) == "$(stat -Lc %d -- "${state%/*}")" ]]; then
      # Lists of one size are nearly always equal, and to miss one only keeps a file.
      stat --printf '%s %n\0' -- "${lists[@]}" | sort -znu | cut -zd' ' -f2- | xargs -0r cat -- || :
    fi
  } 2>/dev/null | sort -zu
}

# Whether the stamps in $1 are of under 100 files of under 1 MB. To hash those is quicker than to
# search the lists of a large mount.
are_few_and_small() { [[ -z $(sed -znE '100{=;q}; /^([^ ]+ ){5}[0-9]{7}/{=;q}' "$1") ]]; }

# Passes the sorted names in the current folder that are still as mount $1 wrote them.
as_written() {
  local held=$1/held
  cat >"$work/asked"
  [[ -s $work/asked ]] || return 0
  cluster_list "$1" written >"$work/written"
  [[ -s $work/written ]] || return 0
  stamps <"$work/asked" >"$work/asked-stamps"
  # A file whose stamp stands has the recorded facts, and need not be read.
  if ! are_few_and_small "$work/asked-stamps" && is_sound "$held"; then
    comm -z12 "$work/asked-stamps" "$held/stamps" | names |
      comm -z12 - <(comm -z12 "$held/facts" "$work/written" | names) |
      comm -z23 - <(comm -z23 "$held/facts" "$work/written" | names)
  fi >"$work/unmoved"
  comm -z23 "$work/asked" "$work/unmoved" | matching "$work/written" | sort -zu - "$work/unmoved"
}

# Passes the sorted names in the current folder whose content may be nowhere else: neither mount $1
# nor the facts in $2 have it, and nor has a container's image. A secret is never among them.
only_copies() {
  local ours=/dev/null
  if [[ -e $1/held/ours ]] && is_sound "$1/held"; then ours=$1/held/stamps; fi
  stamps | sed -z '/^[^ ]* [8a]... /!d' | comm -z23 - "$ours" >"$work/unvouched"
  [[ -s $work/unvouched ]] || return 0
  names <"$work/unvouched" | comm -z23 - <(sort -zu -- "$1/secrets" 2>/dev/null) >"$work/present"
  as_written "$1" <"$work/present" | comm -z13 - "$work/present" >"$work/theirs"
  [[ -s $work/theirs ]] || return 0
  # A file may differ in its mode alone.
  sort -zu -- "$work/written" "$2" | any_mode >"$work/known"
  shapes <"$work/theirs" | any_mode | comm -z12 - "$work/known" | sed -z '/^F/!d' | names | sums |
    comm -z12 - "$work/known" | names | comm -z13 - "$work/theirs" | not_the_images
}
any_mode() { sed -z 's/^F[0-7]* /F /' | sort -zu; }
# `$state/container` is as old as the node's container.
not_the_images() {
  if [[ $owner && -e $state/container ]] && ! is_lasting .; then
    xargs -0r sh -c 'exec find "$@" -maxdepth 0 -cnewer "$0" -print0' "$state/container"
  else
    cat
  fi
}

# Prints the names in list $1 that no symlink leads to, and that are no part of a mount's source.
deletable() {
  local name last='' inside='' spared source
  mapfile -d '' spared < <({ printf '.\0'; cat -- "$1"; } | stamps |
    sed -zE "/^[^ ]+ [^ ]+ ($sources) /!d" | names)
  while IFS= read -rd '' name; do
    [[ $name == ./?* ]] || continue
    for source in "${spared[@]}"; do [[ $name/ != "$source"/* ]] || continue 2; done
    if [[ ${name%/*} != "$last" ]]; then
      last=${name%/*} inside=
      if cd -P -- "$real/$last" 2>/dev/null && [[ ${PWD%/} == "$real${last#.}" ]]; then inside=1; fi
    fi
    [[ -z $inside ]] || printf '%s\0' "$name"
  done <"$1"
}

# A new container may have other files at a mount's path: its image's, in place of our volume.
is_same_folder() { [[ -z $owner ]] || says "$1/inode" "$(stat -c %i .)"; }

# Lists in $work/leaving the names of mount $1 that are not in the list $2, and in $work/doomed
# those of them that are secret, or that we created and that are as we left them. Enters the folder
# if there are any.
find_leaving() {
  : >"$work/doomed"
  { cat -- "$1"/{created,secrets,held/names} 2>/dev/null || :; } | sort -zu |
    comm -z23 - "$2" >"$work/leaving"
  [[ -s $work/leaving ]] || return 0
  enter_real || { : >"$work/leaving"; return 0; }
  is_same_folder "$1" || return 0
  cluster_list "$1" created | comm -z12 - "$work/leaving" >"$work/ours"
  deletable "$work/ours" | as_written "$1" >"$work/doomed"
  [[ -s $1/secrets ]] || return 0
  sort -zu -- "$1/secrets" | comm -z12 - "$work/leaving" >"$work/ours"
  deletable "$work/ours" | sort -zuo "$work/doomed" - "$work/doomed"
}
