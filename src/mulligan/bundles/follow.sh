# Runs the tool of its own name, and has it follow links if an argument is or holds a link to the live files.
mulligan_bin=${0%/*}
mulligan_tool=${0##*/}
PATH=:$PATH:
while case $PATH in *":$mulligan_bin:"*) ;; *) false ;; esac; do
  PATH=${PATH%%":$mulligan_bin:"*}:${PATH#*":$mulligan_bin:"}
done
PATH=${PATH#:}
PATH=${PATH%:}

mulligan_meets_link() {
  while [ $# -gt 0 ]; do
    case $mulligan_tool/$# in cp/1 | rsync/1) return 1 ;; esac
    case $1 in "$MULLIGAN_BUNDLE"*) mulligan_operand=$1 ;; /*) mulligan_operand='' ;; *) mulligan_operand=./$1 ;; esac
    if [ -L "$mulligan_operand" ] || [ -d "$mulligan_operand" ]; then
      find "$mulligan_operand" -type l -exec ls -ld {} + 2>/dev/null | grep -q -- ' -> /.*/\./' && return
    fi
    shift
  done
  return 1
}

[ "$mulligan_tool" != find ] || case ${1--} in -[HLP]) exec find "$@" ;; -* | '!' | '(') set -- . "$@" ;; esac
mulligan_meets_link "$@" || exec "$mulligan_tool" "$@"
case $mulligan_tool in
  find | du | stat) exec "$mulligan_tool" -L "$@" ;;
  tar) case $1 in -*) exec tar -h "$@" ;; *) mulligan_options=$1 && shift && exec tar "${mulligan_options}h" "$@" ;; esac ;;
  cp | rsync)
    # The last of -a and -L wins.
    case $1 in -[aRr] | -a? | -?a | -a??) mulligan_options=$1 && shift && exec "$mulligan_tool" "$mulligan_options" -L "$@" ;; esac
    exec "$mulligan_tool" -L "$@"
    ;;
  *) exec "$mulligan_tool" -f "$@" ;;
esac
