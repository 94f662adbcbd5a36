"""Getting launches into Slurm's queue. One that Slurm cannot take just now waits here, at no cost to its job."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from mulligan.backends.base import Launch, Notice, Queued
from mulligan.backends.slurm import classify, wrapper
from mulligan.backends.slurm.arrays import ArrayIds, Throttles
from mulligan.backends.slurm.batches import Batch, BatchMember, LiveAttempts, SlurmAttempt
from mulligan.backends.slurm.cluster import ClusterInfo
from mulligan.backends.slurm.commands import SlurmCommandError, sbatch
from mulligan.backends.slurm.request import SubmitGroup, batch_options, group_by_parents, job_options, launch_settings
from mulligan.backends.slurm.schema import SlurmSettings, merge_settings, parse_signal_option
from mulligan.model.evidence import Verdict
from mulligan.model.resources import Resources

_UNLIMITED = sys.maxsize
_FULL_LIMIT_RETRY_INTERVAL = 60.0  # Other jobs than ours count towards a limit, and may have ended.


class SubmitLimit:
    """A SubmitLimit learns by trial how many more jobs Slurm will take, since Slurm does not say.

    Each refusal halves the size of the next array. Once a single job is refused the limit is full, and there is then
    room for as many as have ended since. `finished_count` is always how many of our attempts have ended so far.
    """

    def __init__(self) -> None:
        self._room = _UNLIMITED
        self._is_halving = False
        self._refused_at = 0.0
        self._finished_count_at_refusal = 0

    def room(self, finished_count: int) -> int:
        """Return the size of the largest array that is worth trying now."""
        if self._room == 0:
            has_waited_long = time.monotonic() - self._refused_at > _FULL_LIMIT_RETRY_INTERVAL
            self._room = _UNLIMITED if has_waited_long else finished_count - self._finished_count_at_refusal
        return self._room

    def on_accepted(self, count: int) -> None:
        """Note that Slurm took so many jobs, so that twice as many are tried next, unless the limit is near."""
        if not self._is_halving:
            self._room = max(self._room, 2 * count)

    def on_refused(self, count: int, finished_count: int) -> None:
        """Note that so many jobs were too many."""
        self._room = count // 2
        self._is_halving = count > 1
        self._refused_at = time.monotonic()
        self._finished_count_at_refusal = finished_count


class Submitter:
    """A Submitter holds the launches that have not been given to sbatch, and submits them as arrays when it can."""

    def __init__(self, attempts: LiveAttempts, directory: str) -> None:
        self._attempts = attempts
        self._directory = directory
        self._waiting: dict[SlurmAttempt, Launch] = {}
        self._limits: defaultdict[object, SubmitLimit] = defaultdict(SubmitLimit)
        self._array_ids = ArrayIds(directory)
        self._announced_limits: set[str] = set()

    def add(self, attempt: SlurmAttempt, launch: Launch) -> None:
        """Keep a launch for the next `submit_waiting`."""
        self._waiting[attempt] = launch

    def needs_node_states(self) -> bool:
        """Return whether a launch that avoids nodes is about to go, so that the states of nodes must be fresh."""
        return any(launch.avoid and self._room_for(launch) for launch in self._waiting.values())

    def submit_waiting(self, cluster: ClusterInfo) -> bool:
        """Submit all that can be submitted now, and return whether there was any.

        It goes round until nothing is left, since submitting a parent lets its dependants follow. If an sbatch may or
        may not have been taken, it raises SlurmCommandError.
        """
        has_submitted = False
        is_trying = bool(self._waiting)
        while is_trying:
            is_trying = False
            throttles = Throttles(self._attempts.by_key.values())
            for group in list(self._ready_groups(cluster)):
                launch = self._first_launch(group)
                room = throttles.take(launch, min(len(group.attempts), self._room_for(launch)))
                if room:
                    is_trying = True
                    has_submitted |= self._try_to_submit(group.limited_to(room), cluster, may_avoid_nodes=True)
                    self._attempts.flush()
        return has_submitted

    def _first_launch(self, group: SubmitGroup) -> Launch:
        """Return a launch that stands for the whole group, whose members have the same resources and settings."""
        return self._waiting[next(iter(group.attempts.values()))]

    def _limit_for(self, launch: Launch) -> SubmitLimit:
        """Return the submit limit that a launch is under. One that holds back a pool need not hold back another."""
        own = launch.settings
        return self._limits[launch.handle.pool.name, own.get("partition"), own.get("qos"), own.get("account")]

    def _room_for(self, launch: Launch) -> int:
        return self._limit_for(launch).room(self._attempts.finished_count)

    def _ready_groups(self, cluster: ClusterInfo) -> Iterator[SubmitGroup]:
        """Group the waiting attempts whose parents are all in Slurm's queue, and withdraw those that cannot run."""
        live = self._attempts.by_key
        self._waiting = {attempt: launch for attempt, launch in self._waiting.items() if attempt.handle.key in live}
        pending_parents = cache(self._pending_parents)
        alike: defaultdict[object, dict[SlurmAttempt, frozenset[SlurmAttempt]]] = defaultdict(dict)
        size_limits: dict[object, Resources] = {}
        for attempt, launch in self._waiting.items():
            handle = launch.handle
            parents = pending_parents(launch.after)
            settings_key = (launch.table or attempt, handle.pool.name)  # The rows of a table share their settings.
            if settings_key not in size_limits:
                size_limits[settings_key] = cluster.limits(merge_settings(handle.pool, launch.settings))
            # If it is too large, it was placed before the limits could be read, and the engine will place it again.
            if parents is None or handle.resources.exceeding(size_limits[settings_key]):
                self._attempts.withdraw(attempt)
            elif all(parent.is_in_queue for parent in parents):
                alike[settings_key, handle.resources, launch.avoid, launch.has_run_before][attempt] = parents
        for parents_of in alike.values():
            yield from group_by_parents(parents_of, cluster.max_array_size)

    def _pending_parents(self, keys: tuple[str, ...]) -> frozenset[SlurmAttempt] | None:
        """Return those of these parents that are still to be waited for, or None if one has failed."""
        pending_keys = [key for key in keys if key not in self._attempts.succeeded_keys]
        live = self._attempts.by_key
        if any(key not in live for key in pending_keys):
            return None
        return frozenset(live[key] for key in pending_keys)

    def _try_to_submit(self, group: SubmitGroup, cluster: ClusterInfo, may_avoid_nodes: bool) -> bool:
        """Submit a group, and return whether Slurm took it. If not, it waits, is changed and sent again, or fails."""
        launch = self._first_launch(group)
        try:
            self._submit(group, cluster, may_avoid_nodes)
        except SlurmCommandError as error:
            message = str(error)
            if classify.is_submit_in_doubt(message):
                raise
            limit_name = classify.submit_limit_name(message)
            if limit_name:
                self._limit_for(launch).on_refused(len(group.attempts), self._attempts.finished_count)
                self._announce_limit(limit_name)
            elif classify.is_dependency_problem(message) and (group.parents or group.corresponding_array):
                self._wait_for_news_of_parents(group)
            elif classify.is_dependency_problem(message) and self._drop_met_dependency(group):
                return self._try_to_submit(group, cluster, may_avoid_nodes)
            elif may_avoid_nodes and launch.avoid:  # The nodes that are left may lack a feature that it needs.
                return self._try_to_submit(group, cluster, may_avoid_nodes=False)
            else:
                self._fail(group, classify.refusal_verdict(message, cluster.partitions))
            return False
        self._limit_for(launch).on_accepted(len(group.attempts))
        return True

    def _wait_for_news_of_parents(self, group: SubmitGroup) -> None:
        """Hold a group back until the next poll, since a parent may have ended and been forgotten since the last."""
        for parent_keys in {self._waiting[attempt].after for attempt in group.attempts.values()}:
            for parent in self._pending_parents(parent_keys) or ():
                parent.is_in_queue = False

    def _drop_met_dependency(self, group: SubmitGroup) -> bool:
        """Remove the user's own --dependency from a retry, and return whether there was one to remove.

        It must have been met if an earlier attempt started, and Slurm may since have forgotten the job that it names.
        """
        launch = self._first_launch(group)
        if not (launch.has_run_before and launch_settings(launch).options.get("dependency")):
            return False
        settings = {**launch.settings, "options": {**launch.settings.get("options", {}), "dependency": None}}
        for attempt in group.attempts.values():
            self._waiting[attempt] = replace(self._waiting[attempt], settings=settings)
        return True

    def _announce_limit(self, name: str) -> None:
        if name not in self._announced_limits:
            self._announced_limits.add(name)
            self._attempts.add_update(Notice(f"Slurm's {name} is reached. The rest are submitted as jobs end."))

    def _fail(self, group: SubmitGroup, verdict: Verdict) -> None:
        for attempt in group.attempts.values():
            del self._waiting[attempt]
            self._attempts.withdraw(attempt, verdict)

    def _submit(self, group: SubmitGroup, cluster: ClusterInfo, may_avoid_nodes: bool) -> None:
        """Write a group's batch to the disk, and only then run sbatch, so that a crash cannot lose track of the job."""
        launch = self._first_launch(group)
        resources = launch.handle.resources
        settings = launch_settings(launch)
        avoid = launch.avoid if may_avoid_nodes else ()
        excluded_nodes = cluster.nodes_to_exclude(avoid, resources, settings) if avoid else []
        batch = self._create_batch(group, settings, avoids_nodes=bool(excluded_nodes))
        launches = {index: self._waiting[attempt] for index, attempt in group.attempts.items()}
        parents = [f"{parent.batch.id}/{parent.index}" for parent in group.parents if parent.batch]
        corresponding_batch = group.corresponding_array.id if group.corresponding_array else None
        array_id = self._array_ids.of(launch)
        script = wrapper.write_script(batch.directory, launches, settings, parents, corresponding_batch, array_id)
        nodes_declare_disk = cluster.limits(settings).disk is not None
        options = job_options(resources, settings, excluded_nodes, nodes_declare_disk)
        batch.save()
        try:
            answer = sbatch(*options, *batch_options(batch, group, settings), script)
        except SlurmCommandError as error:
            if classify.is_submit_in_doubt(str(error)):
                self._mark_submitted(group, batch)  # The next poll looks for it.
            else:
                batch.discard()
            raise
        # A site's filter may print more. Without an id, the next poll looks for it.
        job_id = re.search(r"(?m)^(\d+)(?:;\S+)?$", answer)
        batch.job = job_id[1] if job_id else None
        batch.save()
        if batch.job and not array_id:
            self._array_ids.save(launch, batch.job)
        batch.make_checkpoint_directories()
        self._mark_submitted(group, batch)

    def _create_batch(self, group: SubmitGroup, settings: SlurmSettings, avoids_nodes: bool) -> Batch:
        """Return a new batch whose manifest describes the group. It is not saved yet."""
        first = self._first_launch(group)
        array = group.corresponding_array
        is_array = list(group.attempts) != [0] or array is not None
        table = first.table if is_array else None
        batch = Batch.create(self._directory, settings.options.get("job-name") or table or first.job, is_array)
        for index, attempt in group.attempts.items():
            launch = self._waiting[attempt]
            stdout = wrapper.separate_stdout_path(launch, settings)
            batch.members[index] = BatchMember(
                key=attempt.handle.key,
                log=os.path.relpath(attempt.handle.log, batch.directory),
                stdout=stdout and os.path.relpath(stdout, batch.directory),
                corresponding_parent=array.members[index].key if array else None,
                checkpoint=launch.checkpoint and os.path.relpath(launch.checkpoint, batch.directory),
            )
        batch.table = first.table
        batch.max_running = first.max_running
        parent_batches = [array, *(parent.batch for parent in group.parents)]
        batch.after = [parent.handle.key for parent in group.parents]
        batch.reads = list({parent_batch.id for parent_batch in parent_batches if parent_batch})
        batch.warning_lead = parse_signal_option(settings.options.get("signal")).lead
        if avoids_nodes:
            batch.own_exclusions = settings.options.get("exclude") or ""
        return batch

    def _mark_submitted(self, group: SubmitGroup, batch: Batch) -> None:
        """Leave a group's attempts to the tracker, and tell the engine their ids if Slurm has given them."""
        self._attempts.batches[batch.name] = batch
        for index, attempt in group.attempts.items():
            del self._waiting[attempt]
            attempt.batch = batch
            attempt.index = index
            attempt.is_in_queue = batch.job is not None
            attempt.is_unsent = False
            if batch.job:
                attempt.last_queued = (batch.slurm_id(index), None)
                self._attempts.add_update(Queued(attempt.handle.key, batch.slurm_id(index)))
