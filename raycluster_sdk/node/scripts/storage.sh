# Tests shared storage, as the user that runs it. Prints `probe KEY VALUE` lines.
# $mark is a folder in $folder. One node makes it, as a driver does for a run, and others write in it.
: "${act?}" "${folder?}" "${mark?}" "${made?}" "${local_s?}" "${network_s?}"
export LC_ALL=C
echo

attempt() {
    local said
    said=$("$@" 2>&1) && return
    said=${said%%$'\n'*}
    echo "probe unwritable ${said##*: }, for uid $UID"
    return 1
}

# Only a network file system has a cache that may hide $1 for long.
await() {
    local above=$1 patience=$network_s
    until [[ -e $above/ ]]; do above=${above%/*}; done
    case $(stat -f -c %T -- "$above/" 2>/dev/null) in
    ext* | xfs | btrfs | zfs | f2fs | tmpfs | overlay*) patience=$local_s ;;
    esac
    SECONDS=0
    until [[ -e $1 ]]; do
        # What a closed folder holds cannot be told.
        [[ -x $above/ ]] || { echo "probe unwritable Permission denied, for uid $UID" && return 1; }
        ((SECONDS < patience)) || { echo "probe unseen $patience" && return 1; }
        sleep 0.25
    done
}

write() { echo "$mark" >"$folder/$mark/$1"; }

make_folder() {
    local top='' above=$folder
    until [[ -e $above/ ]]; do top=$above above=${above%/*}; done
    attempt mkdir -p -- "$folder" && echo "probe made $top"
}

case $act in
make) make_folder ;;
mark) make_folder && attempt mkdir -- "$folder/$mark" && attempt write first ;;
find) await "$folder" ;;
read)
    await "$folder/$mark" && await "$folder/$mark/first" && attempt cat -- "$folder/$mark/first" &&
        attempt write "$RANDOM$RANDOM"
    ;;
erase)
    [[ -z $mark ]] || rm -rf -- "${folder:?}/$mark"
    while [[ $made && $folder/ == "$made"/* ]] && rmdir -- "$folder"; do folder=${folder%/*}; done
    ;;
esac 2>/dev/null
echo "probe done"
