# The node's half of a sync.
# 
# It reads each mount's facts and names, deletes what has left them, and answers with the names that
# it needs. Then it reads one archive. It holds no lock while it waits for the client, whose link may
# have died unnoticed; the next sync just takes its work folder away.
# 
# Needs `tag`, `run`, `last_member`, `superseded`, `count`, and `use N` to set mount N's variables.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

take_turn() { lock_ledger; [[ -d $work ]] || fail "$superseded"; }
says() { local line; { read -r line <"$1"; } 2>/dev/null && [[ $line == "$2" ]]; }
unfinish() { [[ ! -f $1/held/digest ]] || : >"$1/held/digest"; }

# Deletes what an earlier sync was unpacking when it was killed.
sweep() {
  if cd -P -- "$real/" 2>/dev/null && [[ ${PWD%/} == "$real" ]]; then
    stages=("$real/$tag"*)
    drop_stages
  fi
}

# Deletes our files of mount $1, except the names in $2, and never through a symlink.
prune() {
  local name last='' inside=''
  sweep
  [[ -s $1/owned ]] || return 0
  comm --nocheck-order -z23 "$1/owned" "$2" >"$work/doomed"
  [[ -s $work/doomed ]] || return 0
  unfinish "$1"
  hold "$real/"
  while IFS= read -rd '' name; do
    [[ $name == ./?* ]] || continue
    if [[ ${name%/*} != "$last" ]]; then
      last=${name%/*} inside=
      if cd -P -- "$real/$last" 2>/dev/null && [[ ${PWD%/} == "$real${last#.}" ]]; then
        inside=1
        unlock "$PWD"
      fi
    fi
    [[ $inside ]] || continue
    if is_folder "$real/$name"; then printf '%s\0' "$real${name#.}" >&3
    else printf '%s\0' "$real${name#.}"; fi
  done <"$work/doomed" >"$work/doomed-files" 3>"$work/doomed-folders"
  cd /
  xargs -0r rm -f -- <"$work/doomed-files"
  # Folders that hold someone else's files stay.
  sort -zr "$work/doomed-folders" | xargs -0r rmdir -- 2>/dev/null || :
  release
  sort -zu "$1/owned" | comm -z12 - "$2" >"$work/owned"
  mv -- "$work/owned" "$1/owned"
}

retire() {
  unfinish "$1"
  if read_mount "$1"; then
    prune "$1" /dev/null
    if [[ -e $1/made ]] && cd -P -- "$real/" 2>/dev/null && [[ $PWD == "$real" ]]; then
      cd /
      rmdir -- "$real" 2>/dev/null || :
    fi
  fi
  rm -rf -- "$1"
}

# Finds or makes the mount's folder, and starts a new record if that has moved.
settle() {
  local made=
  locate "$path" "$file" "$into"
  [[ -d $root ]] || [[ $name ]] || made=1
  make_folder "$root" "$folder_mode"
  relock
  [[ $name || -z $owner ]] || chown -- "$owner" "$root"
  cd -P -- "$root"
  local here=${PWD%/}
  if ! read_mount "$mount" || [[ $folder != "$root" || $real != "$here" ]]; then
    rm -f -- "$mount/made"
    retire "$mount"
    mkdir -- "$new.mount"
    printf '%s\0' "$configured" "$root" "$here" >"$new.mount/mount"
    mv -T -- "$new.mount" "$mount"
  fi
  [[ -z $made ]] || : >"$mount/made"
  if [[ $name ]]; then
    printf '%s./%s\0' "$file_shape" "$name" "$file_sum" "$name" | sort -z >"$new/facts"
    printf './%s\0' "$name" >"$new/names"
    read_mount "$mount"
    prune "$mount" "$new/names"
  fi
  cd -- "$root"
}

# Answers with the names that differ, and the stamps of those and of all not as we left them.
survey() {
  local facts=/dev/null stamps=/dev/null present=(./*)
  if is_sound "$mount/held"; then facts=$mount/held/facts stamps=$mount/held/stamps; fi
  : >"$new.stamps"; : >"$new.strange"; : >"$new.right"
  if ((${#present[@]} == 0)); then
    cat -- "$new/names"
  elif [[ $undrifted && $facts != /dev/null ]] && keeps_every_name; then
    cat -- "$stamps" >"$new.stamps"
    comm -z23 "$new/facts" "$facts" | names
  else
    stamps <"$new/names" >"$new.stamps"
    comm -z23 "$new.stamps" "$stamps" >"$new.strange"
    if [[ -s $new.strange ]]; then names <"$new.strange" | matching "$new/facts" >"$new.right"; fi
    { comm -z23 "$new/facts" "$facts"; comm -z3 "$new.stamps" "$stamps"; } | names |
      comm -z12 - "$new/names" | comm -z23 - "$new.right"
  fi >"$new.needed"
  [[ -z $owner ]] || sed -z "/^$owner /d" "$new.stamps" | names >>"$new.needed"
  [[ ! -s $new.needed ]] || unfinish "$mount"
  printf './%s\0' "$name"
  cat -- "$new.needed" "$new.strange"
  if [[ -s $new.needed && -s $new.stamps ]]; then stamps <"$new.needed"; fi
  printf 'next\0'
}
keeps_every_name() {
  [[ ! -e $new.same-names ]] || return 0
  comm -z23 "$mount/held/names" "$new/names" >"$new.dropped" && [[ ! -s $new.dropped ]]
}

commit() {
  local stage=$root/$run-$1 present
  cd -- "$root"
  # A finished record lists every name that we own.
  [[ ! -s $new.claimed || -e $new.same-names ]] || unfinish "$mount"
  if [[ -s $new.claimed ]]; then
    : >>"$mount/owned"
    sort -zu "$mount/owned" "$new.claimed" >"$work/owned"
    mv -- "$work/owned" "$mount/owned"
  fi
  if [[ -s $new.sent ]]; then
    open_stage "$stage"
    hold .
    present=(./*)
    if ((${#present[@]} > 1)); then stamps <"$new.sent"; fi >"$new.before"
    comm -z23 "$new.before" "$new.stamps" >"$new.strange"
    if [[ -s $new.strange ]]; then
      # A host that shares the folder was quicker. Replacing its copies would spoil its stamps.
      # Modes that start with 4 are folders, which stay in the stage.
      sed -z '/^[^ ]* 4... /d' "$new.strange" | names | matching "$new/facts" |
        (cd -- "$stage/new" && xargs -0r rm -f --)
    fi
    place "$stage" "$root"
    stamps <"$new.sent" >"$new.after"
    release
    if [[ $missing ]]; then
      names <"$new.after" | comm -z13 - "$new.sent" | sed -z 's/^/gone /'
    fi >"$new.gone"
    if [[ -s $new.strange ]]; then
      # The slower way: the first stamp of each name.
      sort -zsu -t/ -k2 "$new.after" "$new.gone" "$new.stamps" | sort -z
    else
      comm -z23 "$new.stamps" "$new.before" | sort -zum - "$new.after" "$new.gone"
    fi >"$new/stamps"
  else
    mv -- "$new.stamps" "$new/stamps"
  fi
  if [[ -s $new.untrue ]]; then
    # The source changed after it was scanned, so the node does not hold that tree.
    sort -z "$new.untrue" | comm -z23 "$new/facts" - >"$work/facts"
    mv -- "$work/facts" "$new/facts"
    digest=
  fi
  echo "$digest" >"$new/digest"
  echo "$listing" >"$new/listing"
  record "$mount" "$new"
}

select_mount() { use "$1"; mount=$ledger/$key new=$work/$1; }

if is_newer; then printf 'newer\0end\0'; exit; fi
((count)) || [[ -d $ledger ]] || exit 0
work=$ledger/work-$run
mkdir -p -- "$work"
trap 'trap "" HUP PIPE TERM; set +e; { drop_stages; rm -rf -- "$work"; } 2>/dev/null' EXIT
declare -A wanted=()
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  wanted[$mount]=1
  mkdir -- "$new"
  head -c "$facts_size" | sort -z >"$new/facts"
  head -c "$names_size" >"$new/names"
done
read -r word && [[ $word == sent ]] || fail "the list of files was cut short"

take_turn
for old in "$ledger"/work-*; do [[ $old == "$work" ]] || rm -rf -- "$old" || :; done
echo "$format" >"$ledger/format"
for mount in "$ledger"/mount-*; do [[ ${wanted[$mount]-} ]] || retire "$mount"; done
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  read_mount "$mount" || continue
  # With the names of the last finished sync, there is nothing to delete.
  if [[ -s $mount/held/digest ]] && says "$mount/held/listing" "$listing"; then
    : >"$new.same-names"
  fi
  says "$mount/held/digest" "$digest" || unfinish "$mount"
  [[ ! $file ]] || continue
  if [[ -e $new.same-names ]]; then sweep; else prune "$mount" "$new/names"; fi
done
((count)) || exit 0
roots=()
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  settle
  survey >>"$work/answer"
  roots[n]=$root
done
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  [[ -s $new.needed ]] || continue
  root=${roots[n]}
  if [[ ! -w $root && ( $nested || ! $file ) ]]; then hold "$root"; unlock "$root"; fi
  make_stage "$root/$run-$n"
  release
  ln -s -- "$root/$run-$n/new" "$work/to$n"
done
exec 9>&-
cat -- "$work/answer"
printf 'end\0'

# -P lets tar follow our links to the stages.
unpack -P -C "$work" && status=0 || status=$?
take_turn
((status == 0)) || exit "$status"
[[ -f $work/$last_member ]] || fail "the files were cut short"
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  root=${roots[n]}
  commit "$n"
done
