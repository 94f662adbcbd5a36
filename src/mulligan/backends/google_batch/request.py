"""The request that creates an attempt's job, in the API's own JSON: its machine, and the shell scripts that it runs.

Everything that the user wrote goes into the scripts quoted, so it stays text.
"""

import os
import re
from hashlib import blake2b
from math import ceil
from shlex import join, quote
from typing import Any
from uuid import UUID

from mulligan.backends import wrappers
from mulligan.backends.base import Launch, UnsupportedJobError
from mulligan.backends.google_batch.machines import HYPERDISK, has_gpus, imposed_size, required_disk_type
from mulligan.backends.google_batch.schema import DATA_DISK, BatchSettings, region_of_zone, settings_for, staging_root
from mulligan.backends.remote.portable import PortableLaunch, to_portable, without_none
from mulligan.model.commands import fill
from mulligan.model.resources import DAY, GIB, KIB, MIB, Resources, format_size
from mulligan.model.transfers import (
    KEPT_DIRECTORY,
    Staging,
    Transfer,
    kept_folder_in_bucket,
    redact_url,
    validation_error,
)

MAX_RUN_TIME = 14 * DAY
Json = dict[str, Any]

RUN_LABEL = "mulligan-run"

# What wrapper.sh prints.
END_OF_LOG = "[mulligan: end of log]"
MISSING_OUTPUT = re.compile(r"\nmulligan: missing output (.*)\n")

_DEVICE = "data"
_KEPT_FILES = rf"(.*/)?{re.escape(KEPT_DIRECTORY)}/.*"
_MAX_LABEL_LENGTH = 63
_RUNNABLES_WHEN_PUBLISHING = 3  # Fetching, the command, and publishing.
_MAX_SCRIPT_BYTES = 120 * KIB  # A container gets it as one argument, and Linux allows 128K.
_SCRIPT_ADVICE = (
    f"A job's command, script and variables are sent as UTF-8 text of at most {format_size(_MAX_SCRIPT_BYTES)}. "
    "Put the rest in the image."
)


def build_request(launch: Launch, default_project: str = "DEFAULT_PROJECT") -> Json:
    """Return the body of `jobs.create` for a launch, or raise UnsupportedJobError."""
    key = launch.handle.key
    settings = settings_for(launch.handle.pool, launch.settings)
    _check_launch(launch, settings)
    size = imposed_size(launch, settings)
    labels = _labels(launch, settings)
    return {
        "parent": parent_path(settings.project or default_project, settings.location),
        "jobId": f"mulligan-{key}",
        "requestId": str(UUID(bytes=blake2b(key.encode(), digest_size=16).digest(), version=4)),
        "job": {
            "labels": labels,
            "taskGroups": [{"taskCount": 1, "taskSpec": _task_spec(launch, size, settings)}],
            "allocationPolicy": _allocation_policy(launch, size, settings) | {"labels": labels},
            "logsPolicy": {"destination": "CLOUD_LOGGING"},
        },
    }


def parent_path(project: str, region: str) -> str:
    return f"projects/{project}/locations/{region}"


def run_label(launch: Launch) -> str:
    """Return the value of RUN_LABEL, by which the jobs of one run are listed."""
    return _label_value(launch.run or "none")


def publishes_files(request: Json) -> bool:
    """Return whether the job that this request creates copies outputs to a bucket."""
    groups = request["job"].get("taskGroups", ())
    return any(len(group["taskSpec"]["runnables"]) == _RUNNABLES_WHEN_PUBLISHING for group in groups)


def _check_launch(launch: Launch, settings: BatchSettings) -> None:
    """Raise UnsupportedJobError for a launch that Batch could never run as it is written."""
    for zone in settings.zones:
        if region_of_zone(zone) != settings.location:
            advice = "Correct the pool's `zones`, or remove its `region`."
            raise UnsupportedJobError(f"the zone {zone} is not in {settings.location}", advice)
    if launch.handle.resources.gpus and not has_gpus(settings):
        advice = "Give the pool a `gpu_type`, or a `machine_type` that has GPUs."
        raise UnsupportedJobError("it asks for GPUs of no type", advice)
    for transfer in launch.staging.inputs + launch.staging.outputs:
        if not transfer.url:
            continue
        problem = validation_error(transfer) or (None if transfer.url.startswith("gs://") else "is not a gs:// URL")
        if problem:
            raise UnsupportedJobError(f"{redact_url(transfer.url)} {problem}", f"Correct {transfer.variable}.")


def _labels(launch: Launch, settings: BatchSettings) -> dict[str, str]:
    labels = {name: fill(value, launch.env) for name, value in settings.labels.items()}
    labels |= {RUN_LABEL: run_label(launch), "mulligan-job": launch.job, "mulligan-attempt": str(launch.attempt)}
    return {name: _label_value(value) for name, value in labels.items()}


def _label_value(text: str) -> str:
    return re.sub("[^-_a-z0-9]+", "-", text.lower())[:_MAX_LABEL_LENGTH]


def _task_spec(launch: Launch, size: Resources, settings: BatchSettings) -> Json:
    return without_none(
        runnables=_runnables(launch, size, settings),
        computeResource={"cpuMilli": ceil(1000 * (size.cpus or 0)), "memoryMib": ceil((size.memory or 0) / MIB)},
        maxRetryCount=0,
        maxRunDuration=f"{ceil(size.time)}s" if size.time else None,
        volumes=[{"deviceName": _DEVICE, "mountPath": DATA_DISK}] if size.disk else None,
    )


def _runnables(launch: Launch, size: Resources, settings: BatchSettings) -> list[Json]:
    """Return the task's steps: fetch the inputs, run the command, and publish the outputs.

    Batch stops at the first that fails, so nothing is published after a failure.
    """
    root = staging_root(launch.image) if size.disk else None
    prelude = wrappers.prelude(launch)
    script = _work_script(launch, size, root)
    if launch.image:
        arguments = ['eval "$1"; eval "$2"', "sh", prelude, script]  # As two, since the size of each is limited.
        work = _container(launch.image, arguments, root, "--gpus all" if has_gpus(settings) else None)
    else:
        work = {"script": {"text": f"#!/bin/sh\n{prelude}\n{script}"}}
    if settings.secrets:
        work["environment"] = {"secretVariables": settings.secrets}
    if root is None:
        return [work]
    runnables = [_container(settings.staging_image, [_fetch_script(launch.staging, root)], root), work]
    publish_script = _publish_script(launch, root)
    if publish_script:
        runnables.append(_container(settings.staging_image, [publish_script], root))
    return runnables


def _container(image: str, shell_arguments: list[str], root: str | None, options: str | None = None) -> Json:
    """Return a runnable that runs `sh -c` in an image, with the data disk at `root`."""
    volumes = [f"{DATA_DISK}:{root}"] if root else None
    commands = ["-c", *shell_arguments]
    fields = without_none(imageUri=image, entrypoint="/bin/sh", commands=commands, volumes=volumes, options=options)
    return {"container": fields}


def _allocation_policy(launch: Launch, size: Resources, settings: BatchSettings) -> Json:
    locations = [f"zones/{zone}" for zone in settings.zones] or [f"regions/{settings.location}"]
    policy = _instance_policy(launch, size, settings)
    return without_none(
        location={"allowedLocations": locations},
        instances=[without_none(policy=policy, installGpuDrivers=has_gpus(settings) or None)],
        serviceAccount=without_none(email=settings.service_account) or None,
        network=_network_policy(settings),
    )


def _instance_policy(launch: Launch, size: Resources, settings: BatchSettings) -> Json:
    """Return the description of the VM, with its GPUs and disks."""
    # `--gpus` needs the container toolkit, which the default image for containers lacks.
    boot_image = settings.boot_image or ("batch-debian" if has_gpus(settings) else None)
    required_type = required_disk_type(settings)
    boot_type = required_type if required_type == HYPERDISK else None
    data_disk = without_none(type=settings.disk_type or required_type, sizeGb=_gigabytes(size.disk))
    return without_none(
        provisioningModel="SPOT" if launch.handle.pool.spot else "STANDARD",
        machineType=settings.machine_type,
        minCpuPlatform=settings.cpu_platform,
        accelerators=[{"type": settings.gpu_type, "count": size.gpus or 1}] if settings.gpu_type else None,
        bootDisk=without_none(image=boot_image, type=boot_type, sizeGb=_gigabytes(settings.boot_disk)) or None,
        disks=[{"deviceName": _DEVICE, "newDisk": data_disk}] if size.disk else None,
    )


def _network_policy(settings: BatchSettings) -> Json | None:
    """Return the VM's network interface, or None if Batch's default will do."""
    if settings.external_ip and not (settings.network or settings.subnetwork):
        return None
    subnetworks = f"regions/{settings.location}/subnetworks"
    network = settings.network or "default"
    # An automatic network has a subnetwork of its own name in each region.
    subnetwork = settings.subnetwork or network.replace("global/networks", subnetworks)
    interface = {
        "network": network if "/" in network else f"global/networks/{network}",
        "subnetwork": subnetwork if "/" in subnetwork else f"{subnetworks}/{subnetwork}",
        "noExternalIpAddress": not settings.external_ip,
    }
    return {"networkInterfaces": [interface]}


def _gigabytes(size: int | None) -> int | None:
    return size and ceil(size / GIB)


def _fetch_script(staging: Staging, root: str) -> str:
    """Return the script that copies the inputs. It also lays out the disk, for an image that does not run as root."""
    inputs, _ = staging.placed(root)
    lines = [f"mkdir -p {join(staging.folders(root))} || finish $?"]
    for transfer, path in inputs:
        target = f"{os.path.dirname(path)}/" if transfer.is_pattern else path
        options = [f"--exclude={_KEPT_FILES}"] if transfer.is_directory else []
        lines.append(_copy_command(transfer, transfer.url, target, *options))
    return _wrapped([*lines, f"chmod -R a+rwX {quote(root)}"])


def _work_script(launch: Launch, size: Resources, root: str | None) -> str:
    """Return the script that runs the command and checks its outputs. It must follow `wrappers.prelude`."""
    portable = to_portable(
        launch,
        max_script_bytes=_MAX_SCRIPT_BYTES,
        script_advice=_SCRIPT_ADVICE,
        checkpoint_advice="Keep checkpoints in a bucket.",
    )
    env = {"TMPDIR": f"{root}/tmp"} if root else {}
    env |= {**portable.env, **_unrequested_size_variables(launch.handle.resources, size)}
    workdir = f"{root}/workingdir" if launch.staging.has_own_workdir else portable.workdir
    _, outputs = launch.staging.placed(root or "")
    staged_paths = [os.path.dirname(path) if transfer.is_pattern else path for transfer, path in outputs]
    lines = [
        f"(enter {quote(workdir)}) || finish 1",
        f"enter {quote(workdir)}",
        f"set -- {join(portable.outputs)}",
        'mulligan_prepare_outputs "$@" || finish 1',
        "(",  # The command runs in a subshell, so that no variable of the job's can upset the wrapper.
        *(f"export {quote(f'{name}={value}')}" for name, value in env.items()),
        *_command_lines(portable),
        ") </dev/null",
        "m_exit=$?",
        f'mulligan_finish_writers "$m_exit" "$@" {join(staged_paths)} || m_exit=1',
        "m_status=$m_exit",
        'for m_output do expect "$m_output" "$m_output"; done',
        *(f"expect {quote(transfer.url)} {_quote_except_stars(path)}" for transfer, path in outputs),
        'mulligan_settle_outputs "$m_status" "$@"',
    ]
    if not outputs:
        return _wrapped([*lines, 'finish "$m_status"'])
    published = " ".join(_quote_except_stars(path) for _, path in outputs)
    lines += [
        '[ "$m_status" = 0 ] || finish "$m_status"',
        f"m_root={quote(root or '')}",
        f"replace_links {published} || finish 1",
    ]
    return _wrapped(lines)


def _publish_script(launch: Launch, root: str) -> str | None:
    """Return the script that copies the outputs to their buckets, or None if there are none."""
    _, outputs = launch.staging.placed(root)
    lines = [
        _copy_command(transfer, path, transfer.folder if transfer.is_pattern else transfer.url)
        for transfer, path in outputs
    ]
    if launch.publisher:
        lines = _with_outdated_set_aside(lines, launch, root)
    return _wrapped([*lines, "finish 0"]) if lines else None


def _with_outdated_set_aside(copies: list[str], launch: Launch, root: str) -> list[str]:
    """Put the calls of published.sh around the lines that copy the outputs."""
    _, outputs = launch.staging.placed(root)
    before = [
        wrappers.settings(launch),
        wrappers.library("published.sh"),
        wrappers.shell_source(__package__, "publishing.sh"),
        wrappers.assignments({"publisher": launch.publisher, "store": "bucket", "lists": f"{root}/lists"}),
        "exec 3>&1",
        'mkdir -p "$mulligan_lists" && : >"$mulligan_lists/files" || finish 1',
    ]
    for transfer, path in outputs:
        folder, name = os.path.split(path)
        arguments = (
            [path, "*", "recursive"] if transfer.is_directory else [folder, re.sub(r"[\\?\[]", r"\\\g<0>", name)]
        )
        before.append(f"note_files {join(arguments)} || finish 1")
    after = []
    for transfer, path in outputs:
        if transfer.is_many:
            here = path if transfer.is_directory else os.path.dirname(path)
            there = transfer.files_folder
            output = wrappers.assignments({"variable": transfer.variable, "there": there, "here": f"{here}/"})
            before += [output, f"mulligan_set_aside_outdated {quote(kept_folder_in_bucket(there))} || finish 1"]
            after += [output, "mulligan_record_times"]
    return [*before, *copies, *after]


def _unrequested_size_variables(requested: Resources, size: Resources) -> dict[str, str]:
    """Return variables that tell a job which names no size what it got, so that it can use a whole machine."""
    variables = {}
    if not requested.cpus:
        variables["MULLIGAN_CPUS"] = str(ceil(size.cpus or 1))
    if not requested.memory:
        variables["MULLIGAN_MEMORY_MB"] = str((size.memory or 0) // MIB)
    return variables


def _command_lines(portable: PortableLaunch) -> list[str]:
    """Return the shell code that becomes the job's command, or writes out its script and runs that."""
    script = portable.script
    if script is None:
        command = portable.command
        return [f"strictly -c -- {quote(command)}" if isinstance(command, str) else f"exec {join(command)}"]
    text = os.fsdecode(script.content)
    path = f'"$m_folder"/{quote(script.name)}'
    interpreter = f"exec {join(script.interpreter)}" if text.startswith("#!") else "strictly"
    return ["m_folder=$(mktemp -d) || exit", f"printf %s {quote(text)} >{path} || exit", f"{interpreter} {path}"]


def _copy_command(transfer: Transfer, source: str, target: str, *options: str) -> str:
    verb = ["rsync", "--recursive"] if transfer.is_directory else ["cp"]
    return join(["copy", *verb, *options, source, target])


def _quote_except_stars(pattern: str) -> str:
    return "*".join(map(quote, pattern.split("*")))


def _wrapped(lines: list[str]) -> str:
    """Return a whole script: wrapper.sh and then these lines. Raises UnsupportedJobError if it cannot be sent."""
    text = "\n".join([wrappers.shell_source(__package__, "wrapper.sh"), *lines, ""])
    if re.search("[\0\ud800-\udfff]", text) or len(text.encode()) > _MAX_SCRIPT_BYTES:
        raise UnsupportedJobError("its command is too large, or is not text", _SCRIPT_ADVICE)
    return text
