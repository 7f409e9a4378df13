# Prints the versions of the running raylet $node_id, whose Python is $python. It needs no login
# shell, since the raylet's own variables are at hand. Needs processes.sh.
: "${state?}" "${node_id?}" "${python?}"
for pid in $(_rc_matching "^--node_id=$node_id$"); do
    IFS= read -r -d '' program <"/proc/$pid/cmdline" && [[ $program == */raylet ]] || continue
    IFS="\"'" read -r _ ray _ < <(grep '^version = ' "${program%/core/src/*}/_version.py")
    while IFS= read -r -d '' variable; do
        [[ $variable == @(LD_LIBRARY_PATH|PYTHONHOME)=* ]] && export "${variable?}"
    done <"/proc/$pid/environ"
    [[ $ray && $("$python" -V) =~ [0-9]+\.[0-9]+\.[0-9]+ ]] &&
        echo "versions $ray ${BASH_REMATCH[0]}"
done 2>/dev/null
exit 0
