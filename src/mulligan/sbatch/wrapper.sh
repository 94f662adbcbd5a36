# Runs the user's script as Slurm would. If that fails, the job holds itself for mulligan's decision before Slurm sees it
# end, so no dependant acts on a failure that may yet be cured.
#
# wrapper.py puts the script and the settings above this text, and submissions.py describes the files. The script must
# inherit the job's environment unchanged, so every name has a prefix, and programs are found with `command -p`.

_mulligan_patience=10 # Seconds to wait for a decision. After that the job holds itself, and gives its nodes back.
_mulligan_signals=(HUP INT QUIT USR1 USR2 ALRM TERM URG XCPU WINCH)

_mulligan_id=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_JOB_ID != "$_mulligan_outer_array" && $SLURM_ARRAY_JOB_ID ]]; then
    _mulligan_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
_mulligan_restarts=${SLURM_RESTART_COUNT:-0}
_mulligan_file=$_mulligan_directory/$_mulligan_id.$_mulligan_restarts

# _mulligan_record LINE...: add facts to the record of this run. It fails if the node cannot reach the state directory.
_mulligan_record() (umask 077 && printf '%s\n' "$@" >>"$_mulligan_file") 2>/dev/null

# Tell the controller that there is news.
_mulligan_notify() (umask 077 && printf . >>"${_mulligan_directory%/*}/news") 2>/dev/null

# Print the time, with a point for its decimals whatever the locale.
_mulligan_now() {
    local now=${EPOCHREALTIME:-$(command -p date +%s)}
    echo "${now/,/.}"
}

# _mulligan_size DESCRIPTOR: print how much has been written to the job's output or error file.
_mulligan_size() { command -p stat -L -c %s "/proc/$$/fd/$1"; }

_mulligan_control() {
    [[ -x $_mulligan_scontrol ]] || _mulligan_scontrol=scontrol
    SLURM_TIME_FORMAT=%s "$_mulligan_scontrol" "$@" 2>/dev/null
}

# _mulligan_ask_slurm FIELD: print one field of what scontrol shows of this job.
_mulligan_ask_slurm() {
    [[ $_mulligan_shown ]] || _mulligan_shown=$(_mulligan_control show job "$_mulligan_id")
    [[ ${_mulligan_shown#*$'\n'} =~ [[:space:]]$1=([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"
}

# Put the job back in the queue, held. Slurm then ends this run.
_mulligan_hold() {
    _mulligan_record holding && _mulligan_control requeuehold "$_mulligan_id" && _mulligan_notify
}

# Keep the job's variables, in case Slurm has forgotten the job when somebody retries it.
_mulligan_save_environment() (
    umask 077
    cd "$_mulligan_directory" && [[ ! -e environment ]] || exit
    command -p cat "/proc/$$/environ" >"environment-$_mulligan_id" && command -p mv "environment-$_mulligan_id" environment
) 2>/dev/null

# Print how many of the script's processes the kernel has killed for their memory, under either version of cgroups.
_mulligan_count_oom_kills() {
    local controllers path
    while IFS=: read -r _ controllers path; do
        case ,$controllers, in
        *,memory,*) echo "/sys/fs/cgroup/memory$path/memory.oom_control" ;;
        ,,) echo "/sys/fs/cgroup$path/memory.events" ;;
        esac
    done </proc/self/cgroup | while read -r path; do
        [[ $path != */step_batch/* ]] || command -p sed -n 's/^oom_kill //p' "$path"
    done
} 2>/dev/null

# Test whether the script or one of its steps has lost a process to the memory limit. Its status need not show that.
_mulligan_ran_out_of_memory() {
    [[ $(_mulligan_count_oom_kills) =~ [1-9] ]] && return
    [[ -f /proc/$$/fd/2 ]] && command -p tail -c "+$((_mulligan_error_start + 1))" "/proc/$$/fd/2" |
        command -p tail -c 262144 | command -p grep -aqE "oom.kill event.* StepId=$SLURM_JOB_ID\."
}

# Find out why TERM came. A job that Slurm is ending for its time limit or for a preemption is still completing, so its
# dependants have not been told, and there is time to hold it. A job that was cancelled stays so.
_mulligan_handle_term() {
    _mulligan_shown=$(_mulligan_control show job "$_mulligan_id")
    [[ $(_mulligan_ask_slurm JobState) != RUNNING && ! $_mulligan_is_ending ]] || return 0
    _mulligan_is_ending=1
    [[ $(_mulligan_ask_slurm Restarts) == "$_mulligan_restarts" ]] || return 0
    if [[ $(_mulligan_ask_slurm Reason) == TimeLimit ]]; then
        _mulligan_record "stopped TIMEOUT"
    elif [[ $(_mulligan_ask_slurm PreemptTime) =~ ^[0-9]+$ ]]; then
        _mulligan_record "stopped PREEMPTED"
    else
        return 0
    fi
    _mulligan_save_environment
    _mulligan_hold
}

# Start an idle process, whose death shows that a signal went to every process of the job.
_mulligan_start_witness() {
    (trap - INT QUIT && PATH=/usr/bin:/bin:$PATH exec sleep 2147483647) &>/dev/null &
    _mulligan_witness=$!
    disown
}

# Give the script the signals that came to this shell, which Slurm takes for the script.
_mulligan_pass_on_signals() {
    local signals=$_mulligan_received signal
    _mulligan_received=
    _mulligan_record "signal ${signals##* }"
    command -p sleep 0.1
    if kill -0 "$_mulligan_witness" 2>/dev/null; then
        for signal in $signals; do kill -s "$signal" "$_mulligan_child" 2>/dev/null; done
    else
        _mulligan_start_witness
    fi
    [[ $signals != *TERM* ]] || _mulligan_handle_term
}

# _mulligan_become_script ARG...: run the script, with the shell options that the job exported and bash has replaced.
_mulligan_become_script() {
    trap - INT QUIT
    local entry
    while IFS= read -r -d '' entry; do
        [[ $entry != SHELLOPTS=* && $entry != BASHOPTS=* ]] || _mulligan_exports+=("$entry")
    done <"/proc/$$/environ"
    ((${#_mulligan_exports[@]} == 0)) || _mulligan_interpreter=(/usr/bin/env "${_mulligan_exports[@]}" "${_mulligan_interpreter[@]}")
    exec "${_mulligan_interpreter[@]}" "$_mulligan_scratch/slurm_script" "$@"
}

# _mulligan_run ARG...: run the script, and set _mulligan_status. A signal interrupts `wait`, which is then repeated.
_mulligan_run() {
    local signal
    _mulligan_status=1
    _mulligan_scratch=$(command -p mktemp -d 2>/dev/null || command -p mktemp -d -p /tmp) || return
    (umask 077 && printf %s "$_mulligan_script" >"$_mulligan_scratch/slurm_script") || return
    command -p chmod u+x "$_mulligan_scratch/slurm_script"
    for signal in "${_mulligan_signals[@]}"; do trap "_mulligan_received+=' $signal'" "$signal"; done
    _mulligan_start_witness
    _mulligan_become_script "$@" <&0 &
    _mulligan_child=$!
    while
        while [[ $_mulligan_received ]]; do _mulligan_pass_on_signals; done
        wait "$_mulligan_child" 2>/dev/null
        _mulligan_status=$?
        [[ $_mulligan_received ]]
    do :; done
    kill "$_mulligan_witness" 2>/dev/null
    command -p rm -rf -- "$_mulligan_scratch"
}

# Wait a little for the controller to say whether the job is over, and test whether it is.
_mulligan_is_over() {
    local deadline=$((SECONDS + _mulligan_patience)) decision
    while ((SECONDS < deadline)); do
        if [[ $_mulligan_received == *TERM* ]]; then
            _mulligan_received=
            _mulligan_handle_term
        fi
        [[ ! $_mulligan_is_ending ]] || return 0
        decision=$(command -p sed -n 's/^decision //p' "$_mulligan_file" 2>/dev/null) || return 0
        [[ $decision != *end ]] || return 0
        [[ ! $decision ]] || return 1
        command -p sleep 0.2
    done
    echo "mulligan: no controller answered, so this job is held. If it stays so: mulligan resume --state ${_mulligan_directory%/*/*}" >&2
    echo "mulligan: if the run has ended, as when a job was released by hand, use retry in place of resume." >&2
    return 1
}

# Wait while slurmctld is down. The job could not be held, and its end would be the first thing that Slurm heard.
_mulligan_wait_for_slurm() {
    local answer
    while answer=$(_mulligan_control ping); [[ $answer == *"is DOWN"* && $answer != *"is UP"* ]]; do
        command -p sleep 5
    done
}

# Test whether the job has been cancelled. Its TERM may still be on the way, and a requeue would bring it back.
_mulligan_was_cancelled() {
    _mulligan_wait_for_slurm
    _mulligan_shown=$(_mulligan_control show job "$_mulligan_id")
    [[ $(_mulligan_ask_slurm JobState) == @(COMPLETING|CANCELLED) && $(_mulligan_ask_slurm Reason) != TimeLimit ]] &&
        [[ ! $(_mulligan_ask_slurm PreemptTime) =~ ^[0-9]+$ ]]
}

# A job with a hard cap on its attempts restarts only when the controller has counted that.
if [[ $_mulligan_is_capped && $_mulligan_restarts != 0 ]]; then
    _mulligan_permit=$(command -p cat "$_mulligan_directory/$_mulligan_id.permit" 2>/dev/null)
    if ((_mulligan_restarts > ${_mulligan_permit:-0})) && _mulligan_record gated; then
        _mulligan_hold
        exit 1
    fi
fi

_mulligan_error_start=$(_mulligan_size 2)
_mulligan_record "started $(_mulligan_now)" "nodes $SLURM_JOB_NODELIST" "name ${SLURM_JOB_NAME//$'\n'/ }" \
    "stdout $(command -p readlink "/proc/$$/fd/1")" "stdout_start $(_mulligan_size 1)" \
    "stderr $(command -p readlink "/proc/$$/fd/2")" "stderr_start $_mulligan_error_start"
[[ ! $_mulligan_origin ]] || command -p ln -sfn -- "$_mulligan_origin" "$_mulligan_directory/$_mulligan_call" 2>/dev/null

_mulligan_run "$@"

_mulligan_facts=("ended $(_mulligan_now)" "status $_mulligan_status")
if _mulligan_ran_out_of_memory; then
    _mulligan_facts+=(out_of_memory)
    ((_mulligan_status)) || _mulligan_status=1
fi
if [[ $_mulligan_status == 0 || $_mulligan_is_ending ]]; then
    _mulligan_record "${_mulligan_facts[@]}"
    exit "$_mulligan_status"
fi

# What Slurm writes to the log from here on is about the hold, and not about the failure.
_mulligan_facts+=("stdout_end $(_mulligan_size 1)" "stderr_end $(_mulligan_size 2)")
_mulligan_save_environment
_mulligan_shown=$(_mulligan_control show job "$_mulligan_id")
[[ ! $(_mulligan_ask_slurm PreemptTime) =~ ^[0-9]+$ ]] || _mulligan_facts+=("stopped PREEMPTED")
if [[ $(_mulligan_ask_slurm Requeue) == 0 ]]; then
    _mulligan_record "${_mulligan_facts[@]}"
elif _mulligan_record "${_mulligan_facts[@]}" failed; then
    _mulligan_notify
    _mulligan_is_over || _mulligan_was_cancelled || _mulligan_hold
fi
exit "$_mulligan_status"
