# Takes a parcel for fetch.sh: one mount's files, into the `stage` of a sync that waits for them.
# shellcheck disable=SC2154  # Variables are shared with the caller and the other scripts.

take() { unpack -C "$stage/"; }
undo() {
  chmod -R u+rwx -- "$stage/"
  find "$stage/" -mindepth 1 -delete
}
