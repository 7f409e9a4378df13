# Replaces the node's record with $record, all at once.
: "${state?}" "${record?}"
# Another cluster's `down` may take away the empty parents in between.
# shellcheck disable=SC2174 # only the node's own folder is private
{
    for _ in 1 2 3; do [[ -d $state ]] || mkdir -p -m 700 "$state" 2>/dev/null; done
    [[ -d $state ]] || mkdir -p -m 700 "$state" || exit
}
umask 077
new=$state/record.$$
printf %s "$record" >"$new" && mv -f "$new" "$state/record.json" && exit
rm -f "$new"
exit 1
