# Replaces the node's record with $record, all at once.
: "${state?}" "${node_folder?}" "${spare_home?}" "${record?}"
# Another cluster's `down` may take away the empty parents in between.
# shellcheck disable=SC2174 # only the node's own folder is private
{
    for _ in 1 2 3; do [[ -d $state ]] || mkdir -p -m 700 "$node_folder" "$state" 2>/dev/null; done
    [[ -d $state ]] || mkdir -p -m 700 "$node_folder" "$state" || exit
}
if [[ $spare_home && (-L $spare_home || ! -O $spare_home) ]]; then
    echo "$spare_home is another user's" >&2
    exit 1
fi
umask 077
new=$state/record.$$
printf %s "$record" >"$new" && mv -f "$new" "$state/record.json" && exit
rm -f "$new"
exit 1
