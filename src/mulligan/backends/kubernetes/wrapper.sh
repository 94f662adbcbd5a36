# Process 1 of an attempt's container, in POSIX sh. It follows the prelude from wrappers.py.
# Arguments: WORKDIR OUTPUT... -- COMMAND...   An empty first word of COMMAND stands for a strict shell.
# Its variables have a prefix because the job's environment, with a table's columns, shares their names.
exec 2>&1

# The termination message outlasts a log that is rotated or cannot be read.
record() {
  printf '%s\n' "$1"
  [ ! -f /dev/termination-log ] || { printf '%s\n' "$1" >>/dev/termination-log; } 2>/dev/null
}

say() { record "mulligan: $1"; }

mulligan_say() { record "mulligan[$mulligan_key] $1: $2"; }

# Calls the function with the outputs among the wrapper's arguments: with_outputs FUNCTION WORKDIR OUTPUT... -- COMMAND...
with_outputs() {
  mulligan_function=$1
  shift 2
  mulligan_is_output=yes
  for mulligan_word do
    shift
    [ "$mulligan_word" != -- ] || mulligan_is_output=''
    [ -z "$mulligan_is_output" ] || set -- "$@" "$mulligan_word"
  done
  "$mulligan_function" "$@"
}

run() {
  cd "$1" 2>/dev/null || { say "cannot work in $1"; exit 1; }
  shift
  while [ "$1" != -- ]; do shift; done
  shift
  [ -z "$1" ] || exec "$@"
  command -v bash >/dev/null && exec bash -e -o pipefail -c -- "$2"
  (set -o pipefail) 2>/dev/null && exec sh -e -o pipefail -c -- "$2"
  exec sh -e -c -- "$2"
}

# Kubernetes signals only process 1. Where that is not this shell, the other processes are not ours.
stop() {
  mulligan_stopped=yes mulligan_interrupted=yes
  if [ $$ = 1 ]; then kill -TERM -1; else kill -TERM "$mulligan_child"; fi 2>/dev/null
}

conclude() {
  mulligan_finish_writers "$mulligan_status" "$@" || mulligan_status=1
  if [ -n "$mulligan_stopped" ]; then
    # Leaving would kill those that are still saving their work. And what was stopped has not succeeded.
    while [ $$ = 1 ] && kill -0 -1 2>/dev/null; do sleep 1; done
    mulligan_settle_outputs 143 "$@"
    exit 143
  fi
  # The runtime can miss an OOM kill that comes just after the start, and a Job that outlives its pod has only the status.
  if [ $$ = 1 ] && grep -q '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; then
    say "a process was OOM-killed"
    [ "$mulligan_status" != 0 ] || mulligan_status=137
  fi 2>/dev/null
  [ "$mulligan_status" != 0 ] || for mulligan_output do
    [ -e "$mulligan_output" ] || { say "missing output $mulligan_output"; mulligan_status=1; }
  done
  mulligan_settle_outputs "$mulligan_status" "$@"
  leave "$mulligan_status"
}

leave() {
  sleep 1 2>/dev/null # containerd drops the output that it has not read when a container ends.
  exit "$1"
}

mulligan_child=''
trap stop TERM INT QUIT # An image can name its own STOPSIGNAL.
with_outputs mulligan_prepare_outputs "$@" || leave 1
[ -z "$mulligan_stopped" ] || exit 143
run "$@" &
mulligan_child=$!
[ -z "$mulligan_stopped" ] || stop
while
  mulligan_interrupted=''
  wait "$mulligan_child"
  mulligan_status=$?
  [ -n "$mulligan_interrupted" ] && kill -0 "$mulligan_child" 2>/dev/null
do :; done
with_outputs conclude "$@"
