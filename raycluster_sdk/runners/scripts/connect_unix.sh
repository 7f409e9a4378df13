# Connects descriptor 3 to the Unix socket $1, and runs the other arguments. bash cannot do that.
if command -v perl >/dev/null; then
    exec perl -MSocket -e '$^F = 3; socket(S, AF_UNIX, SOCK_STREAM, 0);
        connect(S, pack_sockaddr_un(shift)) or die "$!\n"; exec @ARGV' "$@"
fi
exec "$(command -v python3 || echo python)" -c 'import os, socket, sys
link = socket.socket(socket.AF_UNIX)
if error := link.connect_ex(sys.argv[1]): sys.exit(os.strerror(error))
link.set_inheritable(True)
os.execvp(sys.argv[2], sys.argv[2:])' "$@"
