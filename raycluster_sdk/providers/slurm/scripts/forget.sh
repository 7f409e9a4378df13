# Removes the notes on $node, whose job has ended, and the saved logs after the last. Needs login.sh.
: "${node?}" "${notes?}"
rm -f "$notes/$node".{job,log,released} || exit
compgen -G "$notes/*.job" >/dev/null || rm -rf "$notes"/{logs,down} 2>/dev/null
rmdir "$notes" "${notes%/*}" 2>/dev/null
