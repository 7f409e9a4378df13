# The node's half of a sync.
# 
# It reads each mount's facts and names, deletes what has left them, and answers with the names that
# it needs. Then it reads one archive. It holds no lock while it waits for the client, whose link may
# have died unnoticed; the next sync just takes its work folder away.
# 
# Needs `tag`, `run`, `last_member`, `superseded`, `untouched`, `count`, and
# `use N` to set mount N's variables.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2164  # strict.sh has set -e.

take_turn() { lock_ledger; [[ -d $work ]] || fail "$superseded"; }
unfinish() { [[ ! -f $1/held/digest ]] || : >"$1/held/digest"; }

# Deletes what an earlier sync was unpacking when it was killed.
sweep() {
  if enter_real; then
    stages=("$real/$tag"*)
    drop_stages
  fi
}

# Deletes the files that mount $1 created and that are as it left them, except the names in $2.
prune() {
  local name last=
  sweep
  hold "$real/"
  find_leaving "$1" "$2"
  if [[ -s $work/doomed ]]; then
    unfinish "$1"
    while IFS= read -rd '' name; do
      name=$real${name#.}
      [[ ${name%/*}/ == "$last" ]] || { last=${name%/*}/; unlock "$last"; }
      if is_folder "$name"; then printf '%s\0' "$name" >&3; else printf '%s\0' "$name"; fi
    done <"$work/doomed" >"$work/doomed-files" 3>"$work/doomed-folders"
    cd /
    xargs -0r rm -f -- <"$work/doomed-files"
    # Folders that hold someone else's files stay.
    sort -zr "$work/doomed-folders" | xargs -0r rmdir -- 2>/dev/null || :
  fi
  release
  [[ ! -s $work/leaving ]] || { keep_only "$1/created" "$2"; keep_only "$1/secrets" "$2"; }
}

retire() {
  unfinish "$1"
  if read_mount "$1"; then
    prune "$1" /dev/null
    if [[ -e $1/made ]] && enter_real; then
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
  if ! is_same_folder "$mount"; then
    rm -f -- "$mount/created"
    stat -c %i . >"$mount/inode"
  fi
  # Our copies may have become the source.
  if [[ -s $mount/created && $(stat -Lc '%i %.9Z' -- "./$name" 2>&1) =~ ^($sources)$ ]]; then
    rm -- "$mount/created"
  fi
  if [[ $name ]]; then
    describe_file
    read_mount "$mount"
    prune "$mount" "$new/names"
  fi
  cd -- "$root"
}

# Puts the files that arrived for mount number $1 in their places, and records them.
commit() {
  local stage=$root/$run-$1 present
  cd -- "$root"
  # A finished record lists every name that we created.
  [[ ! -s $new.created || -e $new.same-names ]] || unfinish "$mount"
  # Both lists grow before the files move, so that a sync which is killed disowns nothing.
  add_to "$mount/written" "$new.written"
  if [[ -s $new.sent || -s $new.unsent ]]; then
    open_stage "$stage"
    [[ ! -s $new.unsent ]] || (cd -- "$stage/new" && xargs -0 rm -f --) <"$new.unsent"
    hold .
    present=(./*)
    if ((${#present[@]} > 1)); then stamps <"$new.sent"; fi >"$new.before"
    comm -z23 "$new.before" "$new.stamps" >"$new.moved"
    if [[ -s $new.moved ]]; then
      # A host that shares the folder was quicker. Replacing its copies would spoil its stamps.
      without_folders <"$new.moved" | names >"$new.appeared"
      matching "$new/facts" <"$new.appeared" >"$new.same"
      (cd -- "$stage/new" && xargs -0r rm -f --) <"$new.same"
      # Any other file that has appeared meanwhile is not of our making.
      sort -zu "$new.created" | comm -z23 - <(comm -z23 "$new.appeared" "$new.same") >"$work/ours"
      mv -- "$work/ours" "$new.created"
    fi
    if [[ -s $new.before ]]; then
      read_mount "$mount"
      without_folders <"$new.before" | names >"$new.replaced"
      deletable "$new.replaced" | only_copies "$mount" "$new/facts" >"$new.theirs"
      set_aside "$new.theirs"
    fi
    add_to "$mount/created" "$new.created"
    add_to "$mount/secrets" "$new.secrets"
    place "$stage" "$root"
    stamps <"$new.sent" >"$new.after"
    release
    if [[ $missing ]]; then
      names <"$new.after" | comm -z13 - "$new.sent" | sed -z 's/^/gone /'
    fi >"$new.gone"
    if [[ -s $new.moved ]]; then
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
  [[ ! -e $mount/secrets && ! -s $new.secrets ]] || mv -- "$new.secrets" "$mount/secrets"
  if [[ $digest && -s $mount/written ]]; then
    keep_only "$mount/written" "$new/facts"
    [[ $(stat -c %s -- "$mount/written") != "$(stat -c %s -- "$new/facts")" ]] || : >"$new/ours"
  fi
  record "$mount" "$new"
}

if is_newer; then printf 'newer\0end\0'; exit; fi
((count)) || [[ -d $ledger ]] || exit 0
work=$ledger/work-$run
mkdir -p -- "$work"
trap 'trap "" HUP PIPE TERM; set +e; { drop_stages; rm -rf -- "$work"; } 2>/dev/null' EXIT
declare -A wanted=()
for key in $untouched; do wanted[$ledger/$key]=1; done
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  wanted[$mount]=1
  read_lists
done
read -r word && [[ $word == sent ]] || fail "the list of files was cut short"

take_turn
for old in "$ledger"/work-*; do [[ $old == "$work" ]] || rm -rf -- "$old" || :; done
echo "$format" >"$ledger/format"
[[ ! -e $ledger/leaving ]] || rm -- "$ledger/leaving"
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
  { compare; printf 'next\0'; } >>"$work/answer"
  [[ ! -s $new.needed ]] || unfinish "$mount"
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
say_if_gzip
cat -- "$work/answer"
printf 'end\0'

# -P lets tar follow our links to the stages. Meanwhile fill_stage.sh may have filled some.
exec 7>&1
inflate "$work/trial" | unpack -P -C "$work" && status=0 || status=$?
take_turn
((status == 0)) || exit "$status"
[[ -f $work/$last_member ]] || fail "the files were cut short"
for ((n = 0; n < count; n++)); do
  select_mount "$n"
  root=${roots[n]}
  commit "$n"
done
