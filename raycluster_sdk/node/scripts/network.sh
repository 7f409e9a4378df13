# Prints a node's addresses, in sections that network.py parses. Part of facts.sh; sends no packet.
# $name is a host name to resolve: $always, or only if the SSH connection shows no usable address.
# $peers are other hosts of the cluster, for a node that knows itself only by a loopback address.
: "${name?}" "${always?}" "${peers?}"
ip() { PATH=$PATH:/usr/sbin:/sbin command ip "$@"; }
say addresses
if ! ip -o address show; then
    # Few images have iproute2.
    say local; grep -B1 'host LOCAL' /proc/net/fib_trie
    say local6; cat /proc/net/if_inet6
fi
say routes; while read -r line; do echo "$line"; done </proc/net/route
read -r _ _ arrived _ <<<"$SSH_CONNECTION"
if [[ $name && ($always || $arrived != *.* || $arrived == *127.*) ]]; then
    say resolved; getent ahostsv4 "$name" || getent ahosts "$name"
fi
if [[ ! $arrived || $arrived == *127.* || $arrived == ::1 ]]; then
    say peers
    for peer in $peers; do
        read -r found _ < <(getent ahostsv4 "$peer" || getent ahosts "$peer")
        ip -o route get "$found" || echo unknown
    done
fi
