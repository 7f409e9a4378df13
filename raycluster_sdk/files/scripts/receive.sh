# Receives an upload into `stage`, ready to be placed. A single file travels as `./file`, and is
# named where it arrives.
# shellcheck disable=SC2154,SC2034  # Variables are shared with the caller and the other scripts.

locate "$path" "$file" "$into"
# A shared folder that is closed to us takes no stage, which is how sharing is usually found.
if [[ $identity && ! -w $root && $(stat -Lc '%i %.9Z' -- "$path" 2>&1) == "$identity" ]]; then
  exit
fi
make_folder "$root" "$folder_mode"
[[ $name ]] || unlock "$root"
stage=$root/$run
make_stage "$stage"
say_if_gzip
printf 'end\0'
exec 7>&1
inflate "$stage/trial" | unpack --ignore-zeros -C "$stage/new"
rm -- "$stage/new/$last_member" 2>/dev/null || fail "the files were cut short"
if [[ $name && $name != file && -e $stage/new/file ]]; then
  mv -T -- "$stage/new/file" "$stage/new/$name"
fi
open_stage "$stage"
hold "$root"
