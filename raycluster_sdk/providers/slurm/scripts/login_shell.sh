# Prints this environment and that of the user's login shell, each between two lines of $mark.
: "${mark?}"
show="echo $mark && env -0 && echo $mark"
eval "$show"
ask() {
    # An interactive shell ignores TERM. The status proves that no start-up file took over.
    # shellcheck disable=SC2016 # for the inner shell
    timeout -s KILL 40 bash --norc -c 'exec -l "$0" "$@"' "$@" \
        -c "bash --norc -c 'hash squeue' && $show && exit 42" </dev/null 2>/dev/null
    (($? == 42))
}
# Start-up files may need a terminal, or be written for bash alone.
ask "${SHELL:-bash}" -i || ask bash --login || :
