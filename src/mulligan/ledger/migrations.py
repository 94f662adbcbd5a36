"""The ledger's formats. Entry N turns format N into format N + 1; a released entry is never edited."""

# Marks the file as ours ("MULL").
APPLICATION_ID = 0x4D554C4C

_FORMAT_1 = """
CREATE TABLE runs (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    name        TEXT NOT NULL,
    identity    TEXT NOT NULL,  -- Equal for invocations that continue one another.
    source      TEXT NOT NULL,  -- JSON: how to make the plan again.
    slots       INTEGER,
    state       TEXT NOT NULL,
    created     REAL NOT NULL,
    driven      REAL NOT NULL,  -- When a controller last took it.
    ended       REAL,
    cancelled   INTEGER NOT NULL,  -- As a whole.
    revision    INTEGER NOT NULL,  -- Raised by a change that the controller must notice.
    rereads     INTEGER NOT NULL,  -- Raised when it must read the jobs file again too.
    pools       TEXT NOT NULL,     -- JSON: all that it has had, so that live attempts can be found without the file.
    generation  INTEGER NOT NULL,  -- Of the lease. Raised by each new controller.
    holder_host TEXT,
    holder_pid  INTEGER,
    renewed     REAL,
    notice      TEXT  -- Why launches are paused.
);
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_identity ON runs (identity);

CREATE TABLE jobs (
    id            INTEGER PRIMARY KEY,
    run_id        INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    name          TEXT NOT NULL,
    table_name    TEXT,
    digest        INTEGER NOT NULL,  -- Of the command and row, as last launched.
    needs_digest  INTEGER NOT NULL,
    requested     TEXT NOT NULL,     -- JSON: the resources that the file asks for.
    grown         TEXT NOT NULL,     -- JSON: those that growth or `retry` has replaced.
    state         TEXT NOT NULL,
    note          TEXT,              -- Why, where no attempt says so.
    stale         TEXT,              -- What has changed since it succeeded.
    removed       INTEGER NOT NULL,
    attempts      INTEGER NOT NULL,
    granted_after INTEGER NOT NULL,  -- Attempts up to this number are history, and spend no budget.
    pinned_pool   TEXT,
    due           REAL,
    ended         REAL,
    checkpoint    INTEGER NOT NULL,  -- A digest of that directory, after its last attempt.
    UNIQUE (run_id, name)
);
CREATE INDEX jobs_by_run ON jobs (run_id);
CREATE INDEX notable_jobs ON jobs (run_id) WHERE state IN ('failed', 'held', 'cancelled') OR stale NOT NULL OR removed;

CREATE TABLE attempts (
    job_id      INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number      INTEGER NOT NULL,
    key         TEXT NOT NULL,
    step        TEXT NOT NULL,
    pool        TEXT NOT NULL,
    backend     TEXT NOT NULL,
    resources   TEXT NOT NULL,
    created     REAL NOT NULL,
    stop        TEXT,
    backend_id  TEXT,
    node        TEXT,
    started     REAL,
    ended       REAL,
    exit_code   INTEGER,
    peak_memory INTEGER,
    cost        REAL,
    cause       TEXT,
    budget      TEXT,  -- The cause that it was charged to. Null where it counts towards nothing.
    evidence    TEXT,
    fingerprint TEXT,
    advice      TEXT,
    decision    TEXT,
    refund      TEXT,  -- Why it spent no budget.
    lesson      TEXT,  -- How other jobs changed where it ran, or its size.
    PRIMARY KEY (job_id, number),
    CHECK (ended IS NOT NULL OR cause IS NULL)
) WITHOUT ROWID;
CREATE UNIQUE INDEX one_live_attempt_a_job ON attempts (job_id) WHERE ended IS NULL;
CREATE INDEX failed_attempts ON attempts (job_id) WHERE cause NOT NULL;

-- Written with the event that calls for them, so each runs at least once.
CREATE TABLE hooks (
    id      INTEGER PRIMARY KEY,
    run_id  INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    job_id  INTEGER REFERENCES jobs ON DELETE CASCADE,
    attempt INTEGER,
    kind    TEXT NOT NULL,
    input   TEXT,
    key     TEXT,  -- Of its latest launch.
    ended   REAL,
    failure TEXT
);
CREATE INDEX hooks_by_run ON hooks (run_id);
CREATE INDEX hooks_by_job ON hooks (job_id);
"""

_FORMAT_2 = """
-- JSON: a digest of the value of each inherited variable that the run's commands name, and that was set.
ALTER TABLE runs ADD COLUMN variables TEXT NOT NULL DEFAULT '{}';

ALTER TABLE attempts ADD COLUMN remark TEXT;  -- What else its backend had to say, even of a success.
"""

MIGRATIONS: tuple[str, ...] = (_FORMAT_1, _FORMAT_2)
