# Listens on each of $targets, written ADDRESS/PORT, until it is ended, or for $seconds.
# Prints `probe listening TARGET` for each, and then `probe done`. It reads and sends nothing.
: "${targets?}" "${seconds?}"
python=$(type -P python3 || type -P python) || exit
# shellcheck disable=SC2086 # one argument for each target
cd / && exec "$python" -I -S -c '
import select, socket, sys, time
held = []
print()
for target in sys.argv[2:]:
    ip, port = target.split("/")
    server = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        server.bind(("", int(port)))
        server.listen(4096)
    except OSError:
        continue
    held.append(server)
    print("probe listening", target)
print("probe done", flush=True)
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    for server in select.select(held, [], [], 1)[0]:
        server.accept()[0].close()
' "$seconds" $targets
