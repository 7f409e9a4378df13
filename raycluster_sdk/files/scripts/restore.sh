# Puts back what save.sh has saved in $saved. A file that a job has changed since is set aside.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

[[ -d $saved ]] || exit 0
lock_ledger
work=$(mktemp -d "$ledger/work-XXXXXXXX")
trap 'rm -rf -- "$work"' EXIT
for copy in "$saved"/mount-*; do
  mount=$ledger/${copy##*/}
  read_mount "$copy" || continue
  ! says "$mount/held/digest" "$(<"$copy/held/digest")" || continue
  mkdir -p -- "$real/"
  enter_real || fail "$target is no longer the folder that it was"
  find_leaving "$mount" "$copy/held/names"
  sort -zr -- "$work/doomed" | xargs -0r rm -df -- 2>/dev/null || :
  only_copies "$mount" "$copy/held/facts" <"$copy/changing" >"$work/changed"
  set_aside "$work/changed"
  tar -xpf "$copy/files.tar"
  rm -rf -- "$mount"
  cp -a -- "$copy" "$work/mount"
  rm -- "$work/mount"/{changing,files.tar}
  mv -T -- "$work/mount" "$mount"
done
rm -rf -- "$saved"
