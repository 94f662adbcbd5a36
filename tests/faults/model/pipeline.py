"""A project whose jobs read sources and each other's outputs, and what a clean run of it gives."""

from zlib import crc32

from faults.model.project import Project

OUTPUTS = "out"
_MOST_PIECES = 3


class Pipeline(Project):
    """The job `a/b` writes `out/a/b`, so a job that needs the table `a` gathers whatever is in `out/a`."""

    has_files = True

    def __init__(self, directory, dice, disk):
        self._disk = disk
        self.directories = set()  # The entries whose outputs are directories.
        self.skippers = set()  # The entries whose tools do nothing if their output exists.
        super().__init__(directory, dice)
        self._add_entry()
        self._write()

    def makes_a_directory(self, job):
        return job.partition("/")[0] in self.directories

    def sources(self, job):
        """Return the file or directory that a job's `sources` stands for, if it has any."""
        written = self.entry_of(job).get("sources", ())
        return [source.replace("{item}", job.partition("/")[2]).removesuffix("/*") for source in written]

    def inputs(self, job):
        entry = self.entry_of(job)
        row = job.partition("/")[2]
        if split := self.split_of(job):
            return [*self.sources(job), output_of(f"{split}/{row}")]
        parents = entry.get("needs", []) + entry.get("after_any", [])
        return [*self.sources(job), *(output_of(parent.replace("{item}", row)) for parent in parents)]

    def work(self, job, command, read):
        """Return the files that a job writes, by path. They depend only on its command, its row and what it reads."""
        inputs = [read(path) for path in self.inputs(job)]
        digest = crc32(repr((job, command, inputs)).encode())
        if not self.makes_a_directory(job):
            return {output_of(job): f"{job} by {command}: {digest}"}
        pieces = range(1 + digest % _MOST_PIECES)
        return {f"{output_of(job)}/p{number}": f"piece {number} of {job} by {command}: {digest}" for number in pieces}

    def clean_run(self):
        """Return the files that each job would write if all ran once, in order, with only the sources there."""
        files = self._disk.read("src")
        made = {}

        def read(path):
            return {name: files[name] for name in sorted(files) if f"{name}/".startswith(f"{path}/")}

        for name, entry in self.document["jobs"].items():
            split = self.split_of(name)
            jobs = [f"{name}/{piece}" for piece in pieces_in(made[split])] if split else self.members(name)
            for job in jobs:
                made[job] = self.work(job, entry["run"], read)
                files |= made[job]
        return made

    def _edits(self):
        return (*super()._edits(), self._extend, self._withdraw, self._withdraw)

    def _shape(self, name, entry, earlier):
        """Most jobs have a parent, and many gather a table."""
        dice = self._dice
        last = earlier[-1] if earlier else None
        if last in self.directories and "each" not in self.entries[last] and dice.random() < 0.8:
            entry |= {
                "each": f"{output_of(last)}/*",
                "key": "stem",
                "needs": [last],
                "outputs": [output_of(name) + "/{stem}"],
            }
        else:
            if last and "each" in self.entries[last] and dice.random() < 0.5:
                entry["needs"] = [last]
            else:
                super()._shape(name, entry, earlier)
            entry["outputs"] = [output_of(name) + "/{item}" * ("each" in entry)]
            if dice.random() < 0.6:
                entry["sources"] = [f"src/{name}/{'{item}' if 'each' in entry else '*'}"]
        if dice.random() < (0.2 if "each" in entry else 0.5):
            self.directories.add(name)
        if dice.random() < 0.4:
            self.skippers.add(name)

    def _row_count(self, is_first):
        return self._dice.choice([0, 0, 2, 3])

    def _write(self):
        super()._write()
        for job in self.jobs:
            for source in self.sources(job):
                if not self._disk.exists(source):
                    self._disk.write(source if "/" in job else f"{source}/a", "as it was at first")


def output_of(job):
    return f"{OUTPUTS}/{job}"


def pieces_in(files):
    return [path.rpartition("/")[2] for path in files]
