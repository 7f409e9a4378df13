# Sends the head's Serve the config that it last ran, with the Python in "$@". Needs find_python.sh.
[[ -e $RAYCLUSTER_NODE/serve.json ]] || exit 0
exec "$@" -I -c '
import os, pathlib, sys, urllib.request as http
env, headers = os.environ, {"Content-Type": "application/json"}
if env.get("RAY_AUTH_MODE") == "token":
    token = env.get("RAY_AUTH_TOKEN") or pathlib.Path(env["RAY_AUTH_TOKEN_PATH"]).read_text()
    headers["Authorization"] = "Bearer " + token.strip()
url = env["RAY_API_SERVER_ADDRESS"] + "/api/serve/applications/"
request = http.Request(url, pathlib.Path(sys.argv[1]).read_bytes(), headers, method="PUT")
http.build_opener(http.ProxyHandler({})).open(request, timeout=180)
' "$RAYCLUSTER_NODE/serve.json"
