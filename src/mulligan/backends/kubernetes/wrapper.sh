# Process 1 of an attempt's container, in POSIX sh.
# Arguments: WORKDIR OUTPUT... -- COMMAND...   An empty first word of COMMAND stands for a strict shell.
# Its variables have a prefix because the job's environment, with a table's columns, shares their names.
exec 2>&1

say() {
  printf 'mulligan: %s\n' "$1"
  { printf 'mulligan: %s\n' "$1" >>/dev/termination-log; } 2>/dev/null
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

mulligan_stopped='' mulligan_child=''
trap stop TERM INT QUIT # An image can name its own STOPSIGNAL.
run "$@" &
mulligan_child=$!
[ -z "$mulligan_stopped" ] || stop
while
  mulligan_interrupted=''
  wait "$mulligan_child"
  mulligan_status=$?
  [ -n "$mulligan_interrupted" ] && kill -0 "$mulligan_child" 2>/dev/null
do :; done

if [ -n "$mulligan_stopped" ]; then
  # Leaving would kill those that are still saving their work. And what was stopped has not succeeded.
  while [ $$ = 1 ] && kill -0 -1 2>/dev/null; do sleep 1; done
  exit 143
fi

# The runtime can miss an OOM kill that comes just after the start.
if [ $$ = 1 ] && grep -q '^oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; then
  say "a process was OOM-killed"
fi 2>/dev/null

shift
[ "$mulligan_status" != 0 ] || while [ "$1" != -- ]; do
  [ -e "$1" ] || { say "missing output $1"; mulligan_status=1; }
  shift
done
sleep 1 2>/dev/null # containerd drops the output that it has not read when a container ends.
exit "$mulligan_status"
