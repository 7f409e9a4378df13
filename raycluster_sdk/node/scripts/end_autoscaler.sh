# Kills Ray's own autoscaler, if our start command gave it a config to launch nodes from.
: "${state?}"
# shellcheck disable=SC2013 # these paths hold no spaces
for file in $(grep -lszxF "RAYCLUSTER_RAY=$state" /proc/[0-9]*/environ); do
    grep -qs 'monitor\.py.*--autoscaling-config' "${file%/*}/cmdline" && kill -9 "${file//[^0-9]}"
done
exit 0
