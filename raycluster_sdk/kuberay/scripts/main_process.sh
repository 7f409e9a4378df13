# shellcheck disable=SC2154 # the container's command has just been started as $main
while kill -0 "$main" 2>/dev/null && ! grep -qsz 'raylet/raylet$' /proc/[0-9]*/cmdline; do sleep 0.2; done
for _ in {1..50}; do kill -0 "$main" 2>/dev/null || { wait "$main"; exit; }; sleep 0.2; done
