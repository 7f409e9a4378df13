# Prints what node/door.py needs to know of the front door, parted by NULs. Changes nothing.
: "${state?}"
folder=$state/services/door pid='' launcher='' program=''
exec 2>/dev/null
read -r pid <"$folder/pid"
read -r launcher <"$folder/launcher"
grep -qszxF "RAYCLUSTER_SERVICE=$folder" "/proc/$pid/environ" || pid=''
[[ -x $folder/haproxy-$HOSTTYPE/haproxy ]] && program=1
printf '\0%s' "$folder" "$HOSTTYPE" "$program" "$launcher" "$pid" "$(cat "$folder/report")"
