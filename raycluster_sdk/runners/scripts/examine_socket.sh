# Says by its exit status why sshd cannot reach the Unix socket $1. Run by sh, so POSIX only.
folder=${1%/*}; while [ -n "$folder" ] && [ ! -e "$folder" ]; do folder=${folder%/*}; done
[ -x "$folder/" ] || exit 11
[ -S "$1" ] || exit 10
[ -w "$1" ] || exit 11
[ -r /proc/net/unix ] || exit 0
while read -r _ _ _ flags _ _ _ path; do
    [ "$flags" = 00010000 ] && [ "$path" -ef "$1" ] && exit 12
done </proc/net/unix
exit 13
