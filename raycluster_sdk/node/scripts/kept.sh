# What a host keeps of a cluster beyond its nodes. Sets `kept`, the node's folder for it.
# shellcheck disable=SC2034 # for the script that follows
: "${kept_place?}" "${own_home?}" "${spare_home?}"
kept=$own_home/$kept_place
print_notes() { cat -- "${kept%/*}"/*/notes.jsonl 2>/dev/null || :; }
add_note() {
    grep -qsxF -- "$1" "$kept/notes.jsonl" && return
    (umask 077 && mkdir -p -- "$kept") && printf '%s\n' "$1" >>"$kept/notes.jsonl"
}
# Enters folder $1, and prints the size of each file that was set aside below it.
list_kept() {
    cd -- "$1" 2>/dev/null || return 0
    find . ! -type d ! -regex '\./\([^/]*/\)?notes\.jsonl' -printf '%s\0'
}
delete_kept() {
    [[ -d ${kept%/*} ]] || return 0
    cd / && chmod -R u+rwX -- "${kept%/*}" 2>/dev/null
    rm -rf -- "${kept%/*}" || return
    rmdir "${kept%/*/*}" "${kept%/*/*/*}" "${kept%/*/*/*/*}" "${kept%/*/*/*/*/*}" "$spare_home" \
        2>/dev/null || :
}
