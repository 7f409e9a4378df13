# Opens a TCP connection to each of $targets, written ADDRESS/PORT, and closes it again.
# Prints `probe dial TARGET` and then open, silent, or the system's error. Waits $seconds for each.
: "${targets?}" "${seconds?}"
type -P timeout >/dev/null || exit
echo
dial() {
    local said status=0
    # shellcheck disable=SC2016 # the inner shell expands it
    said=$(LC_ALL=C BASH_ENV='' timeout "$seconds" bash --norc -c ': <>"/dev/tcp/$0"' "$1" 2>&1) ||
        status=$?
    case $status in
    0) echo "probe dial $1 open" ;;
    124) echo "probe dial $1 silent" ;;
    *) echo "probe dial $1 ${said##*: }" ;;
    esac
}
for target in $targets; do dial "$target" & done
wait
echo "probe done"
