# Leaves $token in the node's folder. Only a step ($exclusive) may replace a token: any other
# caller's idea of it may be out of date.
: "${state?}" "${token?}" "${exclusive?}" "${id?}"
kept=; { read -r kept <"$state/token"; } 2>/dev/null
if [[ -d $state && $kept != "$token" && ($exclusive || ! $kept) ]]; then
    (umask 077; echo "$token" >"$state/token.$id" && mv -f "$state/token.$id" "$state/token") ||
        exit
fi
