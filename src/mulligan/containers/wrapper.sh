# Runs a container's command, in POSIX sh. The container ends when this does, so it stays for the command's writers.
# It follows leftovers.sh, the attempt's settings and `mulligan_finish`, which calls that library with the outputs.

mulligan_say() {
  [ "$1" != unfinished ] || echo "mulligan: stopped before it had finished writing: $2" >&2
  { printf '%s %s\n' "$1" "$2" >>"$mulligan_report"; } 2>/dev/null
}

mulligan_pass_on() {
  mulligan_interrupted=yes
  kill -s "$1" "$mulligan_child" 2>/dev/null
}

# As on the host, a stop is for every process.
mulligan_stop_all() {
  trap '' TERM
  mulligan_stopped=yes
  mulligan_interrupted=yes
  kill -TERM "-$$" 2>/dev/null || mulligan_pass_on TERM
}

mulligan_child=''
trap mulligan_stop_all TERM
for mulligan_signal in INT HUP QUIT USR2 XCPU; do
  trap "mulligan_pass_on $mulligan_signal" "$mulligan_signal"
done
trap 'mulligan_pass_on "$mulligan_warning"' USR1

# A background command would otherwise lose its input, and ignore INT and QUIT. Only bash can undo the latter by itself.
exec 3<&0
(
  trap - INT QUIT
  case $1 in *=*) ;; *) env --default-signal true 2>/dev/null && set -- env --default-signal=INT,QUIT -- "$@" ;; esac
  export "$mulligan_mark" _MULLIGAN_REPORT="$mulligan_report"
  exec "$@" <&3 3<&-
) &
mulligan_child=$!
exec 3<&-
[ -z "$mulligan_stopped" ] || exit 143
while
  mulligan_interrupted=''
  wait "$mulligan_child" 2>/dev/null
  mulligan_status=$?
  [ -n "$mulligan_interrupted" ] && [ "$mulligan_status" -gt 128 ] && kill -0 "$mulligan_child" 2>/dev/null
do :; done

mulligan_finish "$mulligan_status" || mulligan_status=1
if [ -n "$mulligan_stopped" ]; then
  while mulligan_find_leftovers; do mulligan_sleep 1; done # The grace period bounds this.
  [ "$mulligan_status" != 0 ] || mulligan_status=143
fi
exit "$mulligan_status"
