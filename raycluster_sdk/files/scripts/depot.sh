# Runs the serving end of the program `peer`, on the rest of the input.
# shellcheck disable=SC2154  # Variables are shared with the caller and the other scripts.

python=$(type -P python3 || type -P python) || fail "there is no python3"
cd / && exec "$python" -I -S -c "$peer" serve
