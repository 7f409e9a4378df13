# Makes Ray's temp folder, and deletes the stored GCS state of every epoch but $gcs_epoch.
: "${state?}" "${temp?}" "${gcs_epoch?}"
# shellcheck disable=SC2174 # the cluster's folder is the private one
echo "$temp" >"$state/temp" && mkdir -p -m 700 "${temp%/*}" && mkdir -p "$temp" || exit
[[ -O ${temp%/*} && ! -L ${temp%/*} ]] || { echo "${temp%/*} is another user's" >&2; exit 1; }
for store in "$state"/gcs/*; do [[ ${store##*/} == "$gcs_epoch" ]] || rm -rf "$store"; done
