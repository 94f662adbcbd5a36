# The start of every script that an attempt runs, in POSIX sh.
exec 2>&1

# Cloud Logging lags. This line tells the controller that it has read everything.
finish() {
  printf '%s\n' '[mulligan: end of log]'
  exit "$1"
}

enter() {
  cd "$1" 2>/dev/null || { printf 'mulligan: cannot work in %s\n' "$1"; exit 1; }
}

strictly() {
  command -v bash >/dev/null && exec bash -e -o pipefail "$@"
  (set -o pipefail) 2>/dev/null && exec sh -e -o pipefail "$@"
  exec sh -e "$@"
}

# Arguments: the output as it was written, then the paths that it matches.
expect() {
  [ "$m_exit" != 0 ] || [ -e "$2" ] || { printf '\nmulligan: missing output %s\n' "$1"; m_status=1; }
}

copy() {
  gcloud storage "$@" --no-user-output-enabled || finish $?
}
