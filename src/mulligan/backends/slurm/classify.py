"""What Slurm's words mean: why it will not take a job, why one will never start, and why one ended.

Nothing here does any I/O. For a job that ended there are two sources, Slurm's report and the wrapper's record, and
either may be missing.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from mulligan import leftovers
from mulligan.backends.slurm.parsing import SlurmReport
from mulligan.backends.slurm.wrapper import WrapperRecord
from mulligan.backends.wrappers import with_reports
from mulligan.model.evidence import Cause, Evidence, Verdict
from mulligan.model.exit_statuses import SIGNAL_EXIT_BASE
from mulligan.model.resources import MINUTE, Resources, format_duration
from mulligan.model.text import did_you_mean

# Failures of sbatch after which the job may be in the queue all the same.
_IN_DOUBT = re.compile(
    r"timed out|unable to con(tact|nect)|zero bytes|connection (refused|reset|failure)|(send|receive|shutdown) failure"
    r"|socket error|file descriptor|header lengths|unexpected message|insane message|broken pipe|no route to"
    r"|network is|transport endpoint|authentication (error|credential)|unpack credential|standby mode|rate limit"
    r"|temporarily unavailable|job record, try again|i/o error|allocate memory|configuration source|status -"
    r"|rejected by handler|quiesce timeout|is shutting down",
    re.I,
)
# A refusal under any policy ends with the same line, so only the line before it tells these from the lasting ones.
_SUBMIT_LIMIT = re.compile(r"\b(QOS|Assoc)?(Max|Grp)Submit\w*")

# Reasons for waiting that never pass. Where slurmctld has a sentence for one, squeue prints that instead of its name.
_IMPOSSIBLE_ANYWHERE = re.compile(r"DependencyNeverSatisfied|Reservation(Deleted|Invalid| .+ (was deleted|is invalid))")
_IMPOSSIBLE_IN_A_PARTITION = re.compile(
    r"BadConstraints|Partition(Time|Node)Limit|PartitionConfig|(Account|QOS)NotAllowed|MaxMemPerLimit|QOSMin\w+"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)\w*|.* permitted to use this partition.*"
)
# sbatch has already checked the account and the QOS. Sound jobs show these while slurmctld lacks its list of accounts.
_ACCOUNTING_REASONS = ("InvalidAccount", "InvalidQOS")
_MAX_ACCOUNTING_DOUBT = 10 * MINUTE
_HELD_AFTER_FAILED_LAUNCH = re.compile(r"requeued.held|JobHoldMaxRequeue", re.I)

_LIST_ASSOCIATIONS = "`sacctmgr show assoc user=$USER` lists yours."
_ASK_FOR_LESS = "Ask for less, or give the pool a `max:` so that such jobs go to another step."
_SHARE_THE_STATE = "The state directory must be on a disk that the compute nodes share: move it with --state."
_ADVICE_BY_PATTERN = {  # The first that matches is given.
    "group (not )?permitted": "Correct `partition`. `scontrol show partition` lists the groups that each allows.",
    "qos specification|InvalidQOS|QOS ?Not ?(Allowed|permitted)": f"Correct `qos`. {_LIST_ASSOCIATIONS}",
    "account": f"Correct `account`. {_LIST_ASSOCIATIONS}",
    r"feature|constraint": "Correct `constraint`. `sinfo -o '%P %f'` lists the features.",
    r"gres|generic resource": "Correct `gpus`, `gpu_type` or `--gres`. `sinfo -o '%P %G'` lists what there is.",
    "reservation": "Correct or remove its `--reservation`.",
    "dependency": "Correct or remove its `--dependency`.",
    r"Max\w*Per|limit|node configuration|PartitionConfig|not be satisfied|node count|processors": _ASK_FOR_LESS,
    r"option|invalid --": "Correct that option. `sbatch --help` lists them.",
}

# The state that a job which Slurm has forgotten must have had, by the messages that Slurm wrote as it ended.
_STATE_BY_MESSAGE = {
    "xceeded.*memory limit": "FAILED",
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "DUE TO JOB REQUEUE": "REQUEUED",
    r"\*\*\* JOB .* CANCELLED AT": "CANCELLED",
}
_FORGOTTEN = "FORGOTTEN"  # Our own state, for a job that left no trace of its end.
_OOM_MESSAGE = re.compile(r"Detected \d+ oom.kill event|[Ee]xceeded (?:job )?memory limit")
_MAX_CLOCK_SKEW = 2.0
_MAX_WARNING_EARLINESS = MINUTE  # Slurm can send the signal of --signal this much before it is due.

_APPTAINER_FAILURE_STATUS = 255
_APPTAINER_ERROR = re.compile(r"(?m)^(?:\x1b\[\d+m)?(?:FATAL:|Error for command \S+|Error:)(?:\x1b\[0m)? *(.+)$")
_DISK_IS_FULL = "no space left|quota exceeded"
_MAKE_ROOM = "Free some space in the state directory, or set APPTAINER_TMPDIR to a larger disk."
_CHECK_IMAGE = "Correct `image`. For a private registry, run `apptainer registry login` first."
_CHECK_APPTAINER = "Check that Apptainer works on the nodes."
_PULL_ELSEWHERE = "If the nodes cannot reach the registry, run `apptainer pull` where you can, and name that file."
_LOAD_APPTAINER = (
    "Load it in the pool's `setup`, as with `module load apptainer`."
    " To run the command on the node itself, give the pool `containers: off`."
)
# For each stage that an attempt can reach before its container: what failed, and each pattern of Apptainer's error
# with its cause and advice. The first that matches is taken, and the last matches anything.
_CONTAINER_FAILURES: dict[str, tuple[str, list[tuple[str, Cause, str | None]]]] = {
    "no_engine": ("cannot run its image", [("", Cause.CONFIG, _LOAD_APPTAINER)]),
    "pulling": (
        "cannot pull its image",
        [
            (_DISK_IS_FULL, Cause.DISK, _MAKE_ROOM),
            ("executable file not found", Cause.CONFIG, _CHECK_APPTAINER),
            ("toomanyrequests|too many requests", Cause.TRANSIENT, None),
            (r"x509|certificate|HTTP response to HTTPS|unknown flag", Cause.CONFIG, _PULL_ELSEWHERE),
            (
                r"(manifest|name)[ _](unknown|invalid)|unauthorized|denied|authentication required|forbidden|not found"
                r"|does not exist|invalid reference|could not parse|unsupported transport|no child with platform"
                r"|no image found|status code 40[134]",
                Cause.CONFIG,
                _CHECK_IMAGE,
            ),
            ("", Cause.TRANSIENT, _PULL_ELSEWHERE),
        ],
    ),
    "starting": (
        "cannot start its container",
        [
            (_DISK_IS_FULL, Cause.DISK, _MAKE_ROOM),
            (r"/bin/sh\b", Cause.CONFIG, "Use an image that has /bin/sh."),
            ("could not open image|image format|architecture", Cause.CONFIG, "Correct `image`."),
            (r"flag|mount source|bind path|^$", Cause.CONFIG, "Correct the pool's `container_options`."),
            ("", Cause.NODE, _CHECK_APPTAINER),
        ],
    ),
}


# Commands that fail


def is_submit_in_doubt(message: str) -> bool:
    """Return whether an sbatch that failed with this message may have submitted its job all the same.

    Only the last line is Slurm's. Those before it can be a site's own words.
    """
    return bool(_IN_DOUBT.search(message.splitlines()[-1]))


def submit_limit_name(message: str) -> str | None:
    """Return the name of the limit on the number of jobs that sbatch met, if that is all that is wrong."""
    if "sleeping and retrying" in message or "MaxJobCount limit" in message:
        return "MaxJobCount"
    match = _SUBMIT_LIMIT.search(message)
    return match[0] if match else None


def is_dependency_problem(message: str) -> bool:
    """Return whether sbatch refused a --dependency. From 23.02 it does so for any job that slurmctld has forgotten."""
    return "Job dependency problem" in message


def is_not_set_up(message: str) -> bool:
    """Return whether a command failed because this host has no Slurm, or no configuration for it.

    A host that fetches its configuration from slurmctld also has none during an outage, but says so in other words.
    """
    return bool(re.search("not on PATH|DNS SRV lookup failed|Unable to process configuration", message))


def not_set_up_verdict(last_line: str) -> Verdict:
    """Return the verdict for an attempt that cannot be submitted because this host has no working Slurm."""
    advice = "Run mulligan on a host where `sinfo` works. Under cron, set PATH, and SLURM_CONF if your site needs it."
    return Verdict(Cause.CONFIG, f"Slurm is not set up here: {last_line}", advice)


def refusal_verdict(message: str, partitions: Iterable[str]) -> Verdict:
    """Return the verdict for a job that sbatch refused with this message. `partitions` are those that exist."""
    lines = (re.sub(r"^sbatch: (error: )?(Batch job submission failed: )?", "", line) for line in message.splitlines())
    reason = "; ".join(line for line in lines if line.strip() and not line.startswith("Try "))
    text = f"Slurm refused it: {reason}"
    if re.search("partition not available|Partition in DOWN state|submissions disabled", reason):
        return Verdict(Cause.CAPACITY, text)
    if "nvalid partition" in reason:
        names = list(partitions)
        wrong_name = re.search(r"partition specified: ([^;]+)", reason)
        suggestion = did_you_mean(wrong_name[1], names) if wrong_name else ""
        listing = f" This cluster has: {', '.join(names)}." if names else ""
        return Verdict(Cause.CONFIG, text, f"Correct `partition`.{suggestion}{listing}")
    specific_reason = reason.partition("Job violates")[0]  # What follows lists every policy.
    return Verdict(Cause.CONFIG, text, _advice_for(specific_reason or reason))


def _advice_for(reason: str) -> str:
    matching = (advice for pattern, advice in _ADVICE_BY_PATTERN.items() if re.search(pattern, reason, re.I))
    return next(matching, "Correct the pool's or the job's Slurm settings.")


# Jobs that do not start


def is_doubted_by_accounting(report: SlurmReport) -> bool:
    """Return whether a job waits because Slurm does not, for now, know its account or its QOS."""
    return report.reason in _ACCOUNTING_REASONS


def stuck_verdict(report: SlurmReport, doubted_for: float = 0) -> Verdict | None:
    """Return a verdict for a waiting job that Slurm will never start, or None if it may yet.

    A job that may use several partitions or QOS shows the reason of just one, even while another would run it.
    `doubted_for` is how many seconds accounting has been seen to doubt the job.
    """
    reason = report.reason or ""
    if verdict := failed_launch_verdict(report):
        return verdict
    is_impossible_here = _IMPOSSIBLE_IN_A_PARTITION.fullmatch(reason) and not report.has_alternatives
    has_lost_its_account = is_doubted_by_accounting(report) and doubted_for > _MAX_ACCOUNTING_DOUBT
    if is_impossible_here or has_lost_its_account or _IMPOSSIBLE_ANYWHERE.fullmatch(reason):
        return Verdict(Cause.CONFIG, f"Slurm would never start it: {reason}", _advice_for(reason))
    return None


def failed_launch_verdict(report: SlurmReport) -> Verdict | None:
    """Return a verdict for a job that Slurm has requeued and held, since a node could not launch it."""
    if _HELD_AFTER_FAILED_LAUNCH.search(report.reason or ""):
        return Verdict(Cause.NODE, f"Slurm could not launch it, and held it: {report.reason}")
    return None


def unstarted_verdict(report: SlurmReport) -> Verdict:
    """Return the verdict for a job that Slurm ended before the wrapper had claimed its attempt."""
    if report.state == "DEADLINE":
        return Verdict(Cause.CONFIG, "Slurm could not start it before its --deadline", "Remove or move the deadline.")
    text = f"Slurm job {report.id} ended {report.state} without reaching its files"
    return _state_verdict(report, WrapperRecord()) or Verdict(Cause.NODE, text, _SHARE_THE_STATE)


# Jobs that ran


def build_evidence(
    report: SlurmReport | None, record: WrapperRecord, requested: Resources, warning_lead: int | None = None
) -> Evidence:
    """Return the evidence of how a job ended, all but its log.

    `warning_lead` is how many seconds before the time limit Slurm was to warn it, if at all.
    """
    report = report or _stand_in_report(state_from_record(record))
    time_limit = max(filter(None, [requested.time, report.time_limit]), default=None)
    verdict = _state_verdict(report, record)
    signal_verdict = _signal_verdict(report, record, time_limit, warning_lead)
    # In Slurm's messages alone, a warning by TERM reads like a cancel.
    is_cancel_a_guess = report.state == "CANCELLED" and not report.job
    if verdict is None or (is_cancel_a_guess and signal_verdict and signal_verdict.cause is Cause.TIMEOUT):
        verdict = signal_verdict
    evidence = Evidence(
        exit_code=_exit_code(report, record),
        signal=report.signal if record.status is None else None,
        verdict=verdict or _wrapper_verdict(record),
        missing_outputs=tuple(record.missing_outputs),
        limits=Resources(memory=requested.memory or record.memory, time=time_limit),
        peak_memory=report.peak_memory,
        node=record.nodes or report.nodes,
        started=record.started or report.started,
        ended=record.ended or report.ended,
    )
    return with_reports(evidence, record.reports)


def with_log(evidence: Evidence, record: WrapperRecord, log: str) -> Evidence:
    """Return the evidence with its log, and with a verdict if the attempt ended before it had entered its container."""
    if evidence.verdict and record.container_stage == "pulling":
        verdict = replace(evidence.verdict, text=f"{evidence.verdict.text}, while its image was being pulled")
        return replace(evidence, log=log, verdict=verdict)
    status = evidence.exit_code or 0
    was_killed = SIGNAL_EXIT_BASE < status < _APPTAINER_FAILURE_STATUS
    if evidence.verdict or was_killed or record.container_stage not in _CONTAINER_FAILURES:
        return replace(evidence, log=log)
    failure, meanings = _CONTAINER_FAILURES[record.container_stage]
    error = "".join(_APPTAINER_ERROR.findall(log)[-1:] or log.strip().splitlines()[-1:]) if status else ""
    cause, advice = next((cause, advice) for pattern, cause, advice in meanings if re.search(pattern, error, re.I))
    return replace(evidence, log=log, verdict=Verdict(cause, f"{failure}: {error or 'nothing was run'}", advice))


def report_before_requeue(report: SlurmReport | None, record: WrapperRecord) -> SlurmReport:
    """Return the report of a requeued job with the state in which its attempt stopped.

    Slurm's last word is of the cancel that kept the job from running again, which says nothing of why it stopped.
    """
    state = state_from_record(record)
    if state not in ("PREEMPTED", "NODE_FAIL"):
        state = "REQUEUED"
    return replace(report, state=state) if report else _stand_in_report(state)


def _stand_in_report(state: str) -> SlurmReport:
    """Return a report that has only a state, for a job that Slurm has forgotten."""
    return SlurmReport(job="", index=None, name="", state=state)


def state_from_record(record: WrapperRecord) -> str:
    """Work out a job's final state from Slurm's messages, or else from the command's exit status."""
    for pattern, state in _STATE_BY_MESSAGE.items():
        if re.search(pattern, record.messages):
            return state
    if record.status is None:
        return _FORGOTTEN
    return "FAILED" if record.status else "COMPLETED"


def _exit_code(report: SlurmReport, record: WrapperRecord) -> int | None:
    """Return the command's own exit status, or else Slurm's. Slurm's 0 means nothing unless the job completed."""
    if record.status is not None:
        return record.status
    return report.exit_code if report.exit_code or report.state == "COMPLETED" else None


def _state_verdict(report: SlurmReport, record: WrapperRecord) -> Verdict | None:
    """Return the verdict that a job's final state implies. Slurm's exit code is no guide: it is mostly 0:0 here."""
    if record.bad_workdir:
        advice = "Create it on a disk that the nodes share."
        return Verdict(Cause.CONFIG, f"cannot work in {record.bad_workdir}", advice)
    state = report.state
    oom_kill = _describe_oom_kill(report, record)
    if state in ("CANCELLED", "NODE_FAIL", "REQUEUED") and _succeeded_unsignalled(report, record) and not oom_kill:
        return None  # That came too late to matter, and running it again would be running it twice.
    if state == "CANCELLED" and _was_cancelled_by_owner(report, record):
        after = f", after {oom_kill}" if oom_kill else ""
        return Verdict(Cause.CANCELLED, f"its owner cancelled it in Slurm{after}")
    if oom_kill:  # A job that has lost a process may then hang until anything else ends it.
        return Verdict(Cause.MEMORY, oom_kill)
    if _was_preempted(report, record):
        text = "Slurm reported PREEMPTED" if state == "PREEMPTED" else "Slurm preempted it, with a grace time"
        return Verdict(Cause.PREEMPTED, text)
    if state in ("TIMEOUT", "DEADLINE"):
        limit = f" at {format_duration(report.time_limit)}" if report.time_limit else ""
        return Verdict(Cause.TIMEOUT, f"Slurm reported {state}{limit}")
    return _infrastructure_verdict(report)


def _infrastructure_verdict(report: SlurmReport) -> Verdict | None:
    """Return a verdict for a job that a node, an administrator or Slurm itself ended."""
    if report.state == "CANCELLED":
        by = "Slurm itself" if report.cancelled_by is None else f"an administrator (uid {report.cancelled_by})"
        return Verdict(Cause.NODE, f"it was cancelled by {by}")
    if report.state in ("NODE_FAIL", "BOOT_FAIL", "REQUEUED"):
        return Verdict(Cause.NODE, f"Slurm reported {report.state}")
    if report.state == _FORGOTTEN:
        return Verdict(Cause.NODE, "it left Slurm's queue with no record of its end")
    return None


def _signal_verdict(
    report: SlurmReport, record: WrapperRecord, time_limit: float | None, warning_lead: int | None
) -> Verdict | None:
    """Return a verdict for a job that ended on a signal, although its state does not show that.

    The warning of --signal turns a timeout into FAILED, or into COMPLETED if the job saves its work and leaves.
    """
    if warning_lead is not None and (record.signal or report.has_signalled_step):
        elapsed = (record.ended or 0) - (record.started or 0)
        if time_limit is None or elapsed >= time_limit - warning_lead - _MAX_WARNING_EARLINESS:
            return Verdict(Cause.TIMEOUT, "it ended on Slurm's warning that its time was running out")
    if record.signal and record.status == 0:
        return Verdict(Cause.UNKNOWN, f"it was sent {record.signal}, and then exited 0")
    return None


def _wrapper_verdict(record: WrapperRecord) -> Verdict | None:
    """Say why the wrapper failed an attempt whose command may have exited 0."""
    reports = dict(record.reports)
    if "unlogged" in reports:
        advice = "Free some space in the state directory, as with `mulligan clean`, or make the job print less."
        return Verdict(Cause.DISK, "its output could not be kept", advice)
    if "uncopied" in reports and record.status == 0:
        advice = "Correct --output or --error, or free some space."
        return Verdict(Cause.CONFIG, f"cannot write {reports['uncopied']}", advice)
    if "cut_short" in reports and record.status:  # With exit 0, it has recovered from one try of `mulligan.run`.
        return Verdict(Cause.ERROR, reports["cut_short"], leftovers.ADVICE)
    if "split" in reports:
        text = f"the project was moved while it ran, and {reports['split']} was made again"
        return Verdict(Cause.CONFIG, text, "Some of its files may be there. Move or remove them, and retry it.")
    return None


def _was_cancelled_by_owner(report: SlurmReport, record: WrapperRecord) -> bool:
    """Return whether it was the job's owner who cancelled it.

    Only accounting says who. Without it, the safe guess is the one that does not bring a cancelled job back.
    """
    if report.cancelled_by == 0 and record.started and (report.started or 0) > record.started + _MAX_CLOCK_SKEW:
        return False  # After a crash slurmctld launched it again, and the node cancelled it as a duplicate.
    return not report.is_from_sacct or (report.cancelled_by is not None and report.cancelled_by == report.owner)


def _describe_oom_kill(report: SlurmReport, record: WrapperRecord) -> str:
    """Describe the kill of any of the job's processes for its memory, or return "" if there was none."""
    if report.out_of_memory:
        return f"Slurm {report.out_of_memory} ended OUT_OF_MEMORY".replace("Slurm a step of", "a step of Slurm")
    if record.had_oom_step or _OOM_MESSAGE.search(record.messages):
        return "Slurm reported a kill for going over the memory limit"
    return ""


def _was_preempted(report: SlurmReport, record: WrapperRecord) -> bool:
    """Return whether a preemption cut the job short.

    A job that finished within its grace time, and was sent no signal, has simply finished, whatever its state. Only
    accounting can show that none of its steps was signalled.
    """
    is_known_whole = report.is_from_sacct and _succeeded_unsignalled(report, record)
    return (report.state == "PREEMPTED" or report.was_preempted or record.was_preempted) and not is_known_whole


def _succeeded_unsignalled(report: SlurmReport, record: WrapperRecord) -> bool:
    """Return whether the command exited 0, with no sign that a signal reached it or any of its steps."""
    was_signalled = record.signal or report.has_signalled_step or "CANCELLED AT" in record.messages
    return record.status == 0 and not was_signalled
