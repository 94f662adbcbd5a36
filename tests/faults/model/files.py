"""What jobs and people do to a pipeline's files, and the promises about those."""

from faults.model.pipeline import OUTPUTS, output_of, pieces_in
from faults.model.staleness import Change
from faults.model.watch import require

from mulligan.model.transfers import KEPT_DIRECTORY

_PARTIAL = "half written"
_NOTES = "notes"
_RESCUED = "mine"
_COARSEST_TIME = 1.0  # Of an attempt's end. A file that is written within it passes for the attempt's own.


class Files:
    def __init__(self, trial):
        self._trial = trial
        self._project = trial.project
        self._disk = trial.disk
        self._dice = trial.dice
        self._writing = {}  # By key, what a running execution will have written if it succeeds.
        self._results = {}  # By job, the files of its last success, less those that a person has done away with.
        self._personal = set()  # The text of each file that a person has put under an output's name.
        self._deleted = set()  # The files that people have deleted, and that have not been made again.
        self.deleted_at = -1

    def start(self, execution):
        """A job reads all that it needs when it starts. It takes a missing file for an empty one, as `cat *` would."""
        job = execution.launch.job
        if job.partition("/")[0] in self._project.skippers and self._disk.exists(output_of(job)):
            return
        self._writing[execution.key] = files = self._project.work(job, execution.launch.command, self._disk.read)
        self._disk.write(min(files), _PARTIAL)

    def end(self, execution):
        job = execution.launch.job
        files = self._writing.pop(execution.key, {})
        if not execution.fate.cause:
            for path, text in files.items():
                self._disk.write(path, text)
            self._results[job] = files
            self._deleted -= files.keys()
            self._project.pieces[job] = pieces_in(self._disk.read(output_of(job)))

    def change_a_source(self):
        sources = [source for job in self._project.jobs for source in self._project.sources(job)]
        if not sources:
            return
        source = self._dice.choice(sources)
        files = self._disk.read(source)
        path = self._dice.choice(list(files))
        readers = [job for job in self._project.known_jobs() if source in self._project.sources(job)]
        if self._dice.random() < 0.2:
            self._did("touch a source", path)
            self._disk.write(path, files[path])
            # Under an attempt, that cannot be told from an edit that was undone.
            live = self._trial.watch.live_executions()
            self._trial.watch.note(Change.TOUCH, [job for job in readers if job in live])
            return
        moment = self._trial.moment()
        if path != source and self._dice.random() < 0.3:
            path = f"{source}/{moment}"
        self._did("change a source", path)
        self._disk.write(path, f"as it was at {moment:05}")  # Often of the same size as before.
        self._trial.watch.note(Change.SOURCE, readers)

    def delete_an_output(self):
        live = self._trial.watch.live_executions()
        jobs = [job for job in self._project.jobs if self._results.get(job) and job not in live]
        jobs = [job for job in jobs if not self._could_pass_for_used_up(job, live)]
        jobs = [job for job in jobs if self._disk.read(output_of(job)) == self._results[job]]
        if not jobs:
            return
        job = self._dice.choice(jobs)
        path = self._dice.choice([output_of(job), min(self._results[job])])
        self._did("delete an intermediate" if self._is_intermediate(job) else "delete a final output", path)
        self._deleted |= self._disk.read(path).keys()
        self._disk.delete(path)
        self._results[job] = self._disk.read(output_of(job))
        self.deleted_at = self._trial.moment()
        self._trial.watch.note(Change.DELETION, [job])

    def drop_a_file(self):
        """Put a person's file under an output's name, or inside it, while no command is about to write there.

        Like make, mulligan takes a result that was corrected by hand as it is. So the person then edits its job too.
        """
        watch = self._trial.watch
        job = self._dice.choice(list(self._project.jobs))
        path = output_of(job) + f"/{_NOTES}" * self._project.makes_a_directory(job)
        live = watch.live_executions().get(job)
        is_unknown_row = "/" in job and not watch.executions(job)
        is_written = live and (not live.ended or self._trial.scheduler.now <= live.ended + _COARSEST_TIME)
        if is_written or is_unknown_row or self._personal.intersection(self._disk.read(path).values()):
            return
        self._did("drop a file", path)
        text = f"written by hand at {self._trial.moment()}"
        self._personal.add(text)
        self._disk.write(path, text)
        self._results.get(job, {}).pop(path, None)
        watch.note(Change.INTRUSION, [job])
        if any(execution.has_succeeded for execution in watch.executions(job)):
            with watch.editing():
                self._project.edit_command(job.partition("/")[0])

    def rescue_notes(self):
        """Move people's files out of output directories, as the refusal to run those jobs asks."""
        for path, text in self._disk.read(OUTPUTS).items():
            if text in self._personal and path.endswith(_NOTES):
                self._disk.write(f"{_RESCUED}/{text}", text)
                self._disk.delete(path)

    def require_as_a_clean_run(self):
        """Only an intermediate file that a person deleted may be missing."""
        self._trial.faults.struck["comparison with a clean run"] += 1
        for job, clean in self._project.clean_run().items():
            found = self._disk.read(output_of(job))
            spared = self._deleted - found.keys() if self._is_intermediate(job) else ()
            expected = {path: text for path, text in clean.items() if path not in spared}
            require(found == expected, "clean run", f"{job} left {found}, and a clean run leaves {expected}")

    def require_nothing_lost(self):
        """A person's file is kept for ever, and a job's result until another attempt has succeeded."""
        texts = {text for top in (OUTPUTS, KEPT_DIRECTORY, _RESCUED) for text in self._disk.read(top).values()}
        require(self._personal <= texts, "people's files", f"{self._personal - texts} is gone")
        for job, files in self._results.items():
            require(texts.issuperset(files.values()), "last result", f"what {job} last made is gone")

    def require_nothing_partial(self):
        partial = [path for path, text in self._disk.read(OUTPUTS).items() if text == _PARTIAL]
        require(not partial, "no partial files", f"a failed attempt left {partial}")

    def _could_pass_for_used_up(self, job, live):
        """Say whether a deletion now would look like the work of a job that removes its input, as `gzip` does."""
        readers = self._project.dependants(job)
        if any(reader in live and live[reader].started is None for reader in readers):
            return True
        is_driven = any(process.controller for process in self._trial.scheduler.processes)
        return len(readers) > 1 and (is_driven or not readers.isdisjoint(live))

    def _is_intermediate(self, job):
        return bool(self._project.dependants(job) & self._project.jobs.keys())

    def _did(self, what, path):
        self._trial.faults.struck[what] += 1
        self._trial.note("someone does", what, path)
