# Unpacks a bundle into an attempt's own copy, and runs the command there. It is POSIX sh.
# wrapper.py adds the settings, mulligan_fetch, mulligan_links, mulligan_install and mulligan_command.
# $mulligan_root is the live directory that was packed. $mulligan_home is the one that the top of the copy stands for.
# The comment on a function starts with its arguments. Comments must have lines of their own, to be removed for sending.
# Global names have a prefix because the job's environment, with a table's columns, shares them.

set -e
[ -z "${BASH_VERSION-}" ] || set +o pipefail
mulligan_start=$PWD
mulligan_path=$PATH

mulligan_fail() {
  echo "mulligan: $1" >&2
  exit 1
}

mulligan_has_command() { command -v "$1" >/dev/null; }

# SHA256. Fetches the archive, and checks its digest if this machine can.
mulligan_download() {
  mulligan_fetch >"$mulligan_archive" </dev/null
  if mulligan_has_command sha256sum && [ "$(sha256sum <"$mulligan_archive" | cut -c -64)" != "$1" ]; then
    mulligan_fail "the bundle that arrived is not the one that was packed. Check its store and fetch."
  fi
}

# URL. Prints the archive from a directory or a bucket, with whichever tool is here.
mulligan_read_store() {
  case $1 in
    /*) cat "$1"; return ;;
    s3://*) if mulligan_has_command aws; then aws s3 cp "$1" -; return; fi ;;
    gs://* | gcs://*) if mulligan_has_command gcloud; then gcloud storage cat "gs://${1#*://}"; return; fi ;;
  esac
  python3 -c 'import fsspec' 2>/dev/null || mulligan_fail "nothing here can read $1. Give the bundle a fetch command."
  python3 -c 'import fsspec, shutil, sys; shutil.copyfileobj(fsspec.open(sys.argv[1]).open(), sys.stdout.buffer)' "$1"
}

# Makes a temporary directory, and prints its path. A container's own disk is read-only under some policies, and shared
# memory is then the place left.
mulligan_make_temporary() { mktemp -d 2>/dev/null || mktemp -d /dev/shm/tmp.XXXXXX; }

# Unpacks the archive into the copy, and enters it.
mulligan_unpack() {
  mkdir -p "$MULLIGAN_BUNDLE"
  tar -xzf - -C "$MULLIGAN_BUNDLE" <"$mulligan_archive"
  cd "$MULLIGAN_BUNDLE"
}

# PATH. Links that path of the copy to the same place under the root. If it ends in "/", the live folder is made first.
mulligan_link() {
  case $1 in */) mkdir -p "$mulligan_root/$1" ;; esac
  set -- "${1%/}"
  mkdir -p "${1%/*}"
  rm -rf "$1"
  ln -s "$mulligan_root/$1" "$1"
  printf '%s\n' "$1" >>"$mulligan_work/rooted"
}

# BASE WORKDIR. Enters the working directory, which is relative to BASE.
mulligan_enter() {
  cd "$1"
  [ -d "$2" ] || mulligan_fail "cannot work in $2: No such file or directory in the bundle"
  CDPATH='' cd -- "$2"
}

# ARGUMENT... Becomes the strictest shell that this machine has.
mulligan_exec_shell() {
  if mulligan_has_command bash; then exec bash -e -o pipefail "$@"; fi
  if (set -o pipefail) 2>/dev/null; then exec sh -e -o pipefail "$@"; fi
  exec sh -e "$@"
}

# PATH. Becomes that script, which need not be executable. Without a #! line it runs as a `run` string does.
mulligan_exec_script() {
  [ -f "$1" ] || mulligan_fail "${1##*/}: No such file or directory in the bundle. Is it ignored, or newer?"
  IFS= read -r mulligan_line <"$1" || :
  case $mulligan_line in '#!'*) exec ${mulligan_line#??} "$@" ;; esac
  mulligan_exec_shell "$@"
}

# Prepares the copy, and becomes the command. The overlay uses the machine's own tools, whatever `install` did to PATH.
mulligan_attempt() {
  trap - INT QUIT
  mulligan_unpack
  (mulligan_list_snapshot)
  mulligan_links
  mulligan_install
  (PATH=$mulligan_path && mulligan_overlay)
  [ ! -d "$mulligan_work/bin" ] || PATH=$mulligan_work/bin:$PATH
  mulligan_command
}

# SIGNAL. Notes a signal, and sends it on to the command, unless the backend signals every process itself: a second TERM
# would make some programs quit unsaved.
mulligan_forward_signal() {
  mulligan_interrupted=yes
  case $1 in TERM | "$mulligan_warning") mulligan_stopped=yes ;; esac
  case $1 in TERM | INT | HUP | QUIT) [ "$mulligan_is_signalled_alone" ] || [ "$1" = "$mulligan_warning" ] || return 0 ;; esac
  kill -s "$1" "$mulligan_child" 2>/dev/null
}

# Waits for the command, and sets $mulligan_status. A trapped signal interrupts `wait`, which is then repeated.
mulligan_wait_for_child() {
  while
    mulligan_interrupted=''
    wait "$mulligan_child" 2>/dev/null
    mulligan_status=$?
    [ -n "$mulligan_interrupted" ] && kill -0 "$mulligan_child" 2>/dev/null
  do :; done
}

# KIND TEXT. Passes a report from leftovers.sh to the backend's wrapper, and prints it if it is meant for the user.
mulligan_say() {
  { printf '%s %s\n' "$1" "$2" >>"${_MULLIGAN_REPORT:-/dev/null}"; } 2>/dev/null || :
  case $1 in
    note) echo "mulligan: $2" ;;
    unfinished) echo "mulligan: error: a process that the command left ($2) was still writing, and was stopped" ;;
  esac >&2
}

# Lets background writers finish, by the rule in leftovers.sh, before their files are moved.
mulligan_await_writers() {
  mulligan_mark=MULLIGAN_BUNDLE=$MULLIGAN_BUNDLE
  mulligan_has_time_limit=${MULLIGAN_TIME_S-}
  eval "set -- $mulligan_output_words"
  for mulligan_word do
    shift
    set -- "$@" "$MULLIGAN_BUNDLE/$mulligan_word"
  done
  mulligan_finish_writers "$mulligan_status" "$@"
}

# Runs the attempt as a child, delivers its files however it ends, and exits with its status.
mulligan_run() {
  mulligan_stopped='' mulligan_child=''
  set +e
  for mulligan_signal in TERM INT HUP QUIT USR1 USR2 XCPU $mulligan_warning; do
    trap "mulligan_forward_signal $mulligan_signal" "$mulligan_signal"
  done
  { (set -e; mulligan_attempt) <&9 9<&- & } 9<&0
  mulligan_child=$!
  mulligan_wait_for_child
  mulligan_await_writers || [ "$mulligan_status" != 0 ] || mulligan_status=1
  trap '' TERM INT HUP QUIT USR1 USR2 XCPU $mulligan_warning
  mulligan_finish "$mulligan_status$mulligan_stopped"
  [ $? = 0 ] || [ "$mulligan_status" != 0 ] || mulligan_status=1
  exit "$mulligan_status"
}

mulligan_export_copy_path() {
  MULLIGAN_BUNDLE=$mulligan_work/tree/$mulligan_nest
  export MULLIGAN_BUNDLE
}

# Delivers the files of an attempt that was killed before it could, and removes its copy.
mulligan_salvage() {
  mulligan_export_copy_path
  set +e
  mulligan_finish killed
}

# The entry point on a machine that shares the controller's disk. It saves its settings, for mulligan_salvage.
mulligan_run_on_shared_disk() {
  mulligan_absent_tool=$(mulligan_missing_tool)
  [ -z "$mulligan_absent_tool" ] || mulligan_fail "$mulligan_absent_tool: command not found. A bundle needs it."
  [ ! -d "$mulligan_work" ] || mulligan_salvage
  mulligan_export_copy_path
  mkdir -p "$mulligan_work"
  printf '%s\n' "$mulligan_settings" >"$mulligan_work/settings"
  mulligan_is_signalled_alone=$([ "$PPID" != 1 ] || echo "by a container's init")
  mulligan_run
}

# SHA256 ROOT HOME KEPT. The entry point on any other machine. There the live files are those of the directory where it
# starts, which may be a volume.
mulligan_run_elsewhere() {
  mulligan_work=$(mulligan_make_temporary)
  mulligan_archive=$mulligan_work/archive
  mulligan_root=$mulligan_start/$2 mulligan_home=$mulligan_start/$3
  mulligan_root=${mulligan_root%/.} mulligan_home=${mulligan_home%/.}
  mulligan_records=$mulligan_start/.mulligan/bundles/records-$1
  mulligan_made=$mulligan_records/made
  mulligan_kept=$mulligan_start/$4/${mulligan_work##*/}
  mulligan_kept_list=/dev/null mulligan_leaves_link=''
  mulligan_is_signalled_alone=$([ "$PPID" = 1 ] || echo "except by a pod's process 1")
  mulligan_export_copy_path
  mulligan_download "$1"
  # Without a bundle, nothing could be written to a read-only directory either.
  if [ -w "$mulligan_start" ]; then
    mulligan_absent_tool=$(mulligan_missing_tool)
    [ "$mulligan_absent_tool" ] || mulligan_run
    echo "mulligan: this machine has no $mulligan_absent_tool, so only what is written under a link outlasts the copy" >&2
  fi
  mulligan_unpack
  mulligan_links
  mulligan_install
  mulligan_command
}
