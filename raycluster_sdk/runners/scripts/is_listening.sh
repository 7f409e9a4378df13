# Prints yes or no for the Unix socket $1, or nothing if the host has no tool to try it with.
if command -v perl >/dev/null; then
    perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0);
        print connect(S, pack_sockaddr_un($ARGV[0])) ? "yes" : "no"' "$1"
elif command -v python3 >/dev/null; then
    python3 -c 'import socket as s, sys
print("no" if s.socket(s.AF_UNIX).connect_ex(sys.argv[1]) else "yes", end="")' "$1"
fi || :
