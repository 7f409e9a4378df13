# Makes the service $name run with the files that `write_files` makes, which have the $digest, under
# the launcher $wanted. Needs services.sh.
# shellcheck disable=SC2154 # set by services.sh
: "${state?}" "${name?}" "${digest?}" "${wanted?}" "${patience?}"
folder=$state/services/$name
mask=$(umask)
umask 077
is_running() {
    read -r pid <"$folder/pid" && grep -qszxF "RAYCLUSTER_SERVICE=$folder" "/proc/$pid/environ"
} 2>/dev/null
put() { mkdir -p "$(dirname "$1")" && printf %s "$2" >"$1"; }
move_in() {
    local file
    while IFS= read -r file; do
        mkdir -p "$folder/${file%/*}" && mv -f "$folder/new/$file" "$folder/$file" || return
    done < <(cd "$folder/new" && find . -type f)
    rm -rf "$folder/new"
}

describe_service "$folder"
intact=''
[[ $launcher == "$wanted" ]] && is_running && intact=1
[[ $intact && $(cat "$folder/digest" 2>/dev/null) == "$digest" ]] && exit 0

rm -rf "$folder/new" && mkdir -p "$folder/new" && cd "$folder/new" && write_files || exit
# A launcher gives far fewer variables than a login.
declare -p PATH HOME USER LOGNAME SHELL LANG LC_ALL TMPDIR XDG_RUNTIME_DIR >variables 2>/dev/null
echo "umask $mask" >>variables
bash --norc verify >&2 || { rm -rf "$folder/new"; exit 1; }
[[ -s reload && $(<run) == "$(cat ../run 2>/dev/null)" ]] || intact=''
cd "$folder" && rm -f digest || exit
if [[ $intact ]]; then
    move_in && pid=$pid bash --norc reload >&2 || exit
else
    stop_service "$folder" && rm -f pid && move_in && : >log || exit
    launch_service "$folder" "$wanted" || exit
fi
until is_running && said=$(bash --norc check 2>&1); do
    if ((SECONDS > patience)); then
        { tail -n 15 log; echo "${said:-the $name did not start within $patience s}"; } >&2
        exit 1
    fi
    sleep 0.05
done
echo "$digest" >digest
