# Becomes a Python that runs $1, or fails. Under a name of its own, so `pkill python` spares it.
[[ -r /proc/self/environ ]] || exit
for python in /usr/bin/python3 /usr/libexec/platform-python "$(type -P python3)"; do
    [[ -x $python ]] && exec -a raycluster-helper "$python" -I -S -c "$1" stdio
done
