# Saves in $saved each mount's ledger, and the files that the coming sync changes or deletes.
# `coming` has the new facts in base64, by target.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.
# shellcheck disable=SC2015  # The last part is for any of the tests before it.

rm -rf -- "$saved" "$saved.part"
(umask 077 && mkdir -p -- "$saved.part")
for mount in "$ledger"/mount-*; do
  read_mount "$mount" && [[ ${coming[$target]+yes} ]] && is_sound "$mount/held" && enter_real ||
    continue
  copy=$saved.part/${mount##*/}
  cp -a -- "$mount" "$copy"
  base64 -d <<<"${coming[$target]}" | sort -z | comm -z23 "$mount/held/facts" - | names |
    stamps | names >"$copy/changing"
  tar -c --null --no-recursion -f "$copy/files.tar" -T "$copy/changing"
done
mv -T -- "$saved.part" "$saved"
