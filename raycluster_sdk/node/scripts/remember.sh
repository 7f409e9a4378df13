# Functions that change the node's memory, with the files of the archive on standard input.
: "${node_folder?}" "${most_lines?}"
memory=$node_folder/memory
umask 077
begin() {
    # Another cluster's `down` may take away the empty parents in between.
    mkdir -p -- "$memory" 2>/dev/null || mkdir -p -- "$memory" || return
    find "$memory" -maxdepth 1 -name 'draft.*' -mmin +60 -exec rm -rf {} + 2>/dev/null
    draft=$(mktemp -d "$memory/draft.XXXXXX") || return
    trap 'rm -rf -- "$draft"' EXIT
    tar -xmf - --no-same-owner -C "$draft"
}
replace() { { [[ -d ${2%/*} ]] || mkdir -p -- "${2%/*}"; } && mv -f -- "$draft/$1" "$2"; }
append() {
    { cat -- "$2" 2>/dev/null; cat -- "$draft/$1"; } | tail -n "$most_lines" >"$draft/whole" &&
        mv -f -- "$draft/whole" "$2"
}
