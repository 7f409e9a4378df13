# Sets $python to one that can run the helper.
for python in /usr/bin/python3 /usr/libexec/platform-python "$(type -P python3)" ''; do
    [[ -x $python ]] && break
done
[[ $python ]] || { echo "the compute node has no python3, which the job needs" >&2; exit 127; }
