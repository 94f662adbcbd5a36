# Runs one attempt on a compute node: claims it, runs its command, and records how that ended.
#
# wrapper.py describes the files in $m_batch. It puts m_batch and the batch's other settings above this text, and then
# leftovers.sh. The prefix m_ keeps these names apart from the job's own environment.

m_max_grace=600 # Seconds. Slurm's own KILL usually follows its TERM much sooner.

# Load this attempt's own settings.
m_index=${SLURM_ARRAY_TASK_ID:-0}
m_array_job=${m_array_job:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}
if ! . "$m_batch/tasks.$((m_index / m_tasks_per_file))"; then
    # The project has been moved. From 23.02, Slurm makes the directories of a job's output again, so remove them.
    if [[ ! -e $m_batch/job.sh ]] && rm -- "$m_batch/$m_index.out"; then
        while [[ $m_batch/ == "$m_project"/* ]] && rmdir -- "$m_batch"; do m_batch=${m_batch%/*}; done
    fi
    exit 1
fi

# m_record EVENT: add a line to the record of this attempt, which wrapper.py reads.
m_record() { printf '%s\n' "$*" >>"$m_batch/$m_index.status"; }

# mulligan_say KIND TEXT: record a report from leftovers.sh.
mulligan_say() { m_record "report $1 $2"; }

# Set m_time to the present time, with a point for its decimals whatever the locale.
m_read_clock() { m_time=${EPOCHREALTIME:-$(date +%s)}; m_time=${m_time/,/.}; }

# m_has_succeeded BATCH/INDEX: test whether that attempt succeeded, by its marker and by what Slurm said of it.
m_has_succeeded() {
    [[ -e $1.clean ]] && ! { [[ -s $1.out ]] && grep -qE 'oom.kill|memory limit|CANCELLED AT' "$1.out"; }
}

# Test whether every parent succeeded. afterok is not enough: it is also satisfied by a parent that Slurm has
# forgotten, and by one that hid a failure under exit 0.
m_parents_succeeded() {
    local parent
    [[ -z $m_corresponding_batch ]] || m_has_succeeded "$m_batch/../$m_corresponding_batch/$m_index" || return
    while read -r parent; do
        m_has_succeeded "$m_batch/../$parent" || return
    done <"$m_batch/parents"
}

# Set the job's variables, run its `setup`, and become its command.
m_exec_command() {
    trap - INT QUIT
    set -- "${m_command[@]}"
    export SLURM_SUBMIT_DIR=$m_directory "$m_report_variable=$m_batch/$m_index.status" "${m_variables[@]}"
    [[ -z $m_name ]] || export SLURM_JOB_NAME=$m_name
    [[ -z $m_has_image ]] || export _MULLIGAN_SCRATCH=$m_scratch
    set -e
    m_setup
    exec -- "$@"
}

# Define `module` if the site has it. Under cron, no login shell has done so.
m_define_module() {
    local file
    for file in /etc/profile.d/{z00_lmod,lmod,modules}.sh; do
        if ! type module &>/dev/null && [[ -r $file ]]; then . "$file" || true; fi
    done
}

# m_mirror FILE COPY: keep a copy of a log in the file that #SBATCH --output or --error named.
m_mirror() {
    m_mirrors+=("$1" "$2")
    [[ $2 != ?*/* || -d ${2%/*} || ! -d $m_batch ]] || mkdir -p -- "${2%/*}"
    if [[ -z $m_appends && ( -f $2 || ! -e $2 ) ]]; then
        tail -c +1 -f "$1" >"$2" &
        m_mirror_pids+=($!)
    fi
}

# Stop following the logs, and write each copy once more, whole.
m_finish_mirrors() {
    if ((${#m_mirror_pids[@]})); then
        kill "${m_mirror_pids[@]}"
        wait "${m_mirror_pids[@]}"
    fi 2>/dev/null
    set -- "${m_mirrors[@]}"
    while (($#)); do
        if [[ $m_appends ]]; then cat <"$1" >>"$2"; else cat <"$1" >"$2"; fi || m_fail "report uncopied $2"
        shift 2
    done
}

# m_fail EVENT: record why the attempt fails, whatever its command returned.
m_fail() {
    m_record "$1"
    m_exit=1
}

# Start a process that appends to the log what the command writes to descriptor 9. Given the log itself, a command
# with `> /dev/stderr` would truncate it.
m_start_relay() {
    coproc { trap '' HUP INT TERM USR1 USR2 && exec cat 3>&1 >>"$m_log"; }
    m_relay_pid=$!
    exec 8<&"${COPROC[0]}"- 9>&"${COPROC[1]}"-
}

# m_finish_relay SECONDS: wait for the relay, and fail if it could not write. Descriptor 8 ends when the relay does.
# A process that the command left can delay that, but only for so many seconds.
m_finish_relay() {
    exec 9>&-
    read -r -t "$1" -u 8
    (($? > 128)) || wait "$m_relay_pid" || (($? == 127)) || m_fail "report unlogged"
}

# Send TERM to the command's processes, unless Slurm has. With proctrack/cgroup it signals only this script, which shows
# in that the idle witness survives. An sbatch script alone gets it, as it would from Slurm.
m_pass_on_term() {
    local pid name
    m_has_passed_term=1
    sleep 0.2
    kill -0 "$m_witness_pid" || return
    if [[ $m_ends_at_once && -z $m_has_image ]]; then
        kill "$m_command_pid"
        return
    fi
    mulligan_find_leftovers
    for pid in $mulligan_leftovers; do
        read -r name <"/proc/$pid/comm"
        case $name in
        srun) ;; # It would kill its tasks, which have had TERM from Slurm and may be saving their work.
        squashfuse* | fuse-overlayfs | fuse2fs) ;; # The image would vanish from under the command.
        *) kill "$pid" ;;
        esac
    done
} 2>/dev/null

# Wait for the processes that are still handling TERM, since Slurm kills them when this script ends.
m_await_stopped_processes() {
    local deadline=$((SECONDS + m_max_grace))
    while ((SECONDS < deadline)) && mulligan_find_leftovers; do sleep 0.5; done
}

# If the project has been renamed, reach its files from now on through descriptor 7, which is open on it.
m_follow_moved_project() {
    local now=/proc/$$/fd/7
    [[ -d $now && ! $m_project -ef $now ]] || return 0
    m_batch=${m_batch/#"$m_project"\//$now/}
    m_log=${m_log/#"$m_project"\//$now/}
    m_outputs=("${m_outputs[@]/#"$m_project"\//$now/}")
    m_mirrors=("${m_mirrors[@]/#"$m_project"\//$now/}")
    m_has_moved=1
}

# Remove the container's scratch directory, and fail if the command never ran there, even if Apptainer exited 0.
m_leave_container() {
    rm -rf -- "$m_scratch" 2>/dev/null || { chmod -R u+rwx -- "$m_scratch" && rm -rf -- "$m_scratch"; } 2>/dev/null
    ((m_exit)) || grep -qx 'container entered' "$m_batch/$m_index.status" || m_exit=1
}

# Record what the log and squeue say of the job's steps, and test whether squeue vouches for them. A step's OOM kill
# and a grace time are soon forgotten, or never reach accounting.
m_check_steps() {
    local said answer
    if [[ -s $m_log ]]; then
        said=$(tail -c 262144 "$m_log" | grep -aE -m 3 "(StepId=|\*\*\* STEP )$SLURM_JOB_ID\.")
    fi
    [[ -z $said ]] || m_record "said ${said//$'\n'/ }"
    if [[ $said || $m_is_awaited ]]; then
        answer=$(SLURM_TIME_FORMAT=%s timeout 20 squeue -h -j "$SLURM_JOB_ID" -O 'DerivedEC:|,PreemptTime:' 2>/dev/null)
        m_record "slurm ${answer//$'\n'/ }"
    fi
    [[ -z $said && $answer =~ (^|[[:space:]])0(:0)?\|[^0-9] ]]
}

# Start only if the parents succeeded, and if no controller has withdrawn the attempt.
if [[ $m_has_parents ]] && ! m_parents_succeeded; then
    m_record gated
    exit 1
fi
# Whoever creates the log owns the attempt.
if ! (set -C && umask 077 && : >"$m_log"); then
    [[ -z $SLURM_RESTART_COUNT ]] || m_record requeued
    exit 1
fi
m_read_clock
m_memory=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-1}))}
m_record "job ${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"$'\n'"started $m_time $m_memory ${SLURM_RESTART_COUNT:-0} $SLURM_JOB_NODELIST"

if ! cd -- "$m_workdir" 2>>"$m_log"; then
    m_record "workdir $m_workdir"
    m_record "ended $m_time 1"
    exit 1
fi
[[ ! -r $m_project ]] || exec 7<"$m_project"
[[ -z $m_checkpoint || -d $m_checkpoint || ! -d $m_batch ]] || mkdir -p -- "$m_checkpoint"
: >>"$m_stdout"
m_start_mirrors
m_start_relay
read -r -u 8 9>&- &
m_witness_pid=$!
mulligan_spared="$m_relay_pid $m_witness_pid ${m_mirror_pids[*]}"
# Slurm gives each task of a step another value, and those tasks are srun's to wait for.
mulligan_mark=${SLURM_TASK_PID:+SLURM_TASK_PID=$SLURM_TASK_PID}
[[ -z $m_has_image ]] || m_scratch=$(mktemp -d -t mulligan.XXXXXXXX 2>&9) # A container's HOME and TMPDIR.

# Run the command, and wait for it. A trapped signal interrupts `wait`, which is then repeated.
trap 'm_signal=TERM m_was_interrupted=1 mulligan_stopped=1' TERM
if [[ $m_warning ]]; then
    m_passed_warning=$m_warning
    [[ -z $m_has_image ]] || m_passed_warning=$m_container_warning # It is translated back inside.
    trap 'm_signal=$m_warning m_was_interrupted=1; kill -s "$m_passed_warning" "$m_command_pid" 2>/dev/null' "$m_warning"
fi
if [[ $m_stdout == "$m_log" ]]; then exec 6>&9; else exec 6>>"$m_stdout"; fi
m_exec_command >&6 2>&9 <"$m_stdin" 6>&- 7<&- 8<&- 9>&- &
m_command_pid=$!
while
    m_was_interrupted=
    [[ -z $mulligan_stopped || $m_has_passed_term ]] || m_pass_on_term
    wait "$m_command_pid" 2>/dev/null
    m_status=$?
    [[ $m_was_interrupted ]]
do :; done
[[ -z $mulligan_stopped || $m_ends_at_once ]] || m_await_stopped_processes

# Let its background writers finish, check its outputs, and record the end. m_status is the command's, m_exit ours.
exec 6>&-
m_exit=$m_status
m_follow_moved_project
if [[ $m_ends_at_once || $m_signal ]]; then
    m_finish_relay 2
else
    [[ ${m_warning:-TERM} == TERM ]] || trap '' "$m_warning" # It was meant for the command.
    mulligan_has_time_limit=$m_has_time_limit
    mulligan_finish_writers "$m_status" "${m_outputs[@]}" || m_exit=1
    m_finish_relay 10
fi
m_follow_moved_project
[[ -z $m_has_image ]] || m_leave_container
[[ ! ($m_has_moved && -e $m_project) ]] || m_fail "report split $m_project"
if [[ $m_signal ]]; then
    m_record "signal $m_signal"
    ((m_exit)) || m_exit=1
fi
for m_output in "${m_outputs[@]}"; do
    ((m_status)) || [[ -e $m_output ]] || m_fail "missing ${m_output#/proc/$$/fd/7/}"
done
m_finish_mirrors
m_check_steps && ((m_exit == 0)) && : >"$m_batch/$m_index.clean"
m_read_clock
m_record "ended $m_time $m_status"
exit "$m_exit"
