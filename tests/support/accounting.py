"""A stand-in for sacct, for histories that a lab cannot make in a few seconds: weeks long, or with GPUs."""

import json
import os
import time

from click.testing import CliRunner

from mulligan.audit import auditor
from mulligan.backends.slurm import history
from mulligan.backends.slurm.commands import SlurmCommandError
from mulligan.cli.commands import mulligan
from mulligan.model.resources import DAY, HOUR


class Accounting:
    """An Accounting answers as sacct does, from the records that a test adds, and runs `mulligan audit` on them."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.now = int(time.time())
        self.clock = self.now - 20 * DAY
        self.fields = ["SubmitLine"]
        self.max_range = None
        self.cluster = None
        self.queries = []
        self._records = []
        monkeypatch.setattr(history, "sacct", self._sacct)
        monkeypatch.setattr(auditor, "_read_cluster", lambda: self.cluster)

    def add(self, name="fit", state="COMPLETED", took=HOUR, at=None, log=None, peak="1G", steps=None, **fields):
        """Add a record, by default after the last. `log` is written to the default place as the job ends."""
        start = self.clock + 60 if at is None else at
        self.clock = max(self.clock, start + took)
        number = str(100 + len(self._records))
        record = {
            "JobID": fields.get("JobIDRaw", number),
            "JobIDRaw": number,
            "JobName": name,
            "State": state,
            "ExitCode": "1:0" if state == "FAILED" else "0:0",
            "Submit": start,
            "Start": start,
            "End": "Unknown" if state in ("RUNNING", "PENDING") else start + took,
            "ElapsedRaw": took,
            "Timelimit": "02:00:00",
            "AllocTRES": "cpu=1,mem=2048M,node=1",
            "ReqCPUS": 1,
            "NodeList": "n1",
            "UID": os.getuid(),
            "User": "me",
            "Partition": "cpu",
            "WorkDir": self.directory,
            "SubmitLine": "sbatch fit.sh",
            **fields,
        }
        batch = {"Start": start, "End": start + took, "TotalCPU": "50:00.500", "MaxRSS": peak, "NTasks": 1, "NNodes": 1}
        self._records.append((record, [batch | step for step in steps or [{}]]))
        if log is not None:
            self.write(f"slurm-{record['JobID']}.out", log, start + took)
        return record

    def write(self, name, text, at):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (at, at))
        return path

    def run(self, *options, expect=0):
        result = CliRunner().invoke(mulligan, ["audit", *options], catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return result.output

    def audit(self, *options):
        return json.loads(self.run("--json", *options))

    def causes(self):
        """Return the cause of each attempt, in order of id."""
        return [attempt["cause"] for attempt in sorted(self.audit()["attempts"], key=lambda attempt: attempt["id"])]

    def _sacct(self, *arguments, **settings):
        options = dict(argument.removeprefix("--").partition("=")[::2] for argument in arguments)
        if "helpformat" in options:
            return " ".join(self.fields)
        self.queries.append(options)
        rows = []
        for record, steps in self._selected(options):
            rows.append(record)
            if "allocations" not in options:
                rows += ({"JobIDRaw": f"{record['JobIDRaw']}.{number}", **step} for number, step in enumerate(steps))
        cells = (
            [f"{row.get(field, '')}{options['delimiter']}" for field in options["format"].split(",")] for row in rows
        )
        return "".join(f"{''.join(row)}\n" for row in cells)

    def _selected(self, options):
        if "jobs" in options:
            ids = set(options["jobs"].split(","))
            return [(record, steps) for record, steps in self._records if {record["JobID"], record["JobIDRaw"]} & ids]
        start, end = (int(options[name].removeprefix("uts")) for name in ("starttime", "endtime"))
        if self.max_range and end - start > self.max_range:
            raise SlurmCommandError("sacct: error: slurmdbd: Too wide of a date range in query")
        return [
            (record, steps)
            for record, steps in self._records
            if record["Submit"] < end and (record["End"] == "Unknown" or record["End"] >= start)
        ]
