PRAGMA application_id = 1297435724;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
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
    lesson      TEXT, remark TEXT, reason TEXT, version TEXT,  -- How other jobs changed where it ran, or its size.
    PRIMARY KEY (job_id, number),
    CHECK (ended IS NOT NULL OR cause IS NULL)
) WITHOUT ROWID;
INSERT INTO "attempts" VALUES(1,1,'971717e1b6bfd6c2','spot','spot','local','{}',1.7987950816615383625e+09,NULL,'2520','host',1.79879508167715120321e+09,1.79879508168723726267e+09,0,12816384,0.000100860595703125,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'1daa2c289920');
INSERT INTO "attempts" VALUES(2,1,'5ac0c9aaa6e49333','spot','spot','local','{}',1.79879508169061136249e+09,NULL,'2532','host',1.79879508169889068599e+09,1.79879508170589876179e+09,0,12816384,7.00807571411132807078e-05,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'6da6e646abf9');
INSERT INTO "attempts" VALUES(3,1,'9a41758af795e5a5','spot','spot','local','{}',1.79879508170677518841e+09,NULL,'2541','host',1.79879508171639108655e+09,1.79879508173485755913e+09,0,12816384,1.84664726257324210076e-04,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'3e9af3e01162');
INSERT INTO "attempts" VALUES(4,1,'e7426db01c635378','spot','spot','local','{}',1.7987950816615383625e+09,NULL,'2522','host',1.79879508167958521843e+09,1.7987950816898839474e+09,0,12816384,1.02987289428710932621e-04,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'f5febe67faca');
INSERT INTO "attempts" VALUES(5,1,'fc28c2f729c49bd2','spot','spot','local','{}',1.79879508173538398742e+09,NULL,'2551','host',1.79879508174283194539e+09,1.79879508176097226146e+09,0,12816384,1.81403160095214847002e-04,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'2e0370befed0');
INSERT INTO "attempts" VALUES(5,2,'949ef29312fae8e3','spot','spot','local','{}',1798795082.12775,NULL,'2672','host',1.79879508214549493783e+09,1.79879508216098952296e+09,0,12812288,1.54945850372314449872e-04,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'its dependencies, or the rows that they have, have changed','2e0370befed0');
INSERT INTO "attempts" VALUES(6,1,'337d6f81f778ce56','spot','spot','local','{}',1.79879508169061136249e+09,NULL,'2533','host',1.79879508169960737225e+09,1.79879508170592069624e+09,1,12816384,6.31332397460937527105e-05,'unknown','unknown','exit 1, and the log is empty',NULL,'Make the command print why it fails, or say what its exit code means under `rules:`.','give up: unknown gets no retries',NULL,NULL,NULL,NULL,'4d0c775b1246');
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
    checkpoint    INTEGER NOT NULL, stamps INTEGER, manifest INTEGER NOT NULL DEFAULT 0, parent_attempts INTEGER NOT NULL DEFAULT 0, starts_afresh INTEGER NOT NULL DEFAULT 0, loops INTEGER NOT NULL DEFAULT 0, advice TEXT, first_name TEXT,  -- A digest of that directory, after its last attempt.
    UNIQUE (run_id, name)
);
INSERT INTO "jobs" VALUES(1,1,'rows/x','rows',1549915399954812488,0,'{}','{}','succeeded',NULL,NULL,0,1,0,NULL,NULL,1.79879508168723726267e+09,0,-1,-3901449042037082148,0,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(2,1,'rows/y','rows',-5325057839482080893,0,'{}','{}','succeeded',NULL,NULL,0,1,0,NULL,NULL,1.79879508170589876179e+09,0,-1,-1046568555282994292,0,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(3,1,'rows/z','rows',1629168937592464639,0,'{}','{}','succeeded',NULL,NULL,1,1,0,NULL,NULL,1.79879508173485755913e+09,0,-1,6646567396924832395,0,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(4,1,'directory',NULL,9018110080345735696,0,'{}','{}','succeeded',NULL,NULL,0,1,0,NULL,NULL,1.7987950816898839474e+09,0,0,0,0,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(5,1,'merge',NULL,-1474043185543779184,-2015280567975386030,'{}','{}','succeeded',NULL,NULL,0,2,1,NULL,NULL,1.79879508216098952296e+09,0,0,0,2,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(6,1,'broken',NULL,-1056613463482207449,-1031005576214422471,'{}','{}','failed',NULL,NULL,0,1,0,NULL,NULL,1.79879508170592069624e+09,0,0,0,1,0,0,NULL,NULL);
INSERT INTO "jobs" VALUES(7,1,'blocked',NULL,-3422964924921413972,-7902023119773143189,'{}','{}','blocked','it depends on "broken", which failed',NULL,0,0,0,NULL,NULL,NULL,0,0,0,0,0,0,NULL,NULL);
CREATE TABLE kept_files (
    run_id         INTEGER NOT NULL,
    job_id         INTEGER NOT NULL,
    attempt        INTEGER NOT NULL,
    path           BLOB NOT NULL,         -- Where it was.
    place          BLOB NOT NULL UNIQUE,  -- Where it is.
    kind           TEXT NOT NULL,
    is_from_before INTEGER NOT NULL,      -- It was there before the attempt. Otherwise the attempt left it.
    note           TEXT,                  -- What it is, if its kind does not say.
    obsolete       INTEGER NOT NULL       -- An attempt has since succeeded, so it is about to be deleted.
);
INSERT INTO "kept_files" VALUES(1,6,1,X'70',X'2E6D756C6C6967616E2D6B6570742F702E7061727469616C2D312E6432383761653533','partial',0,NULL,0);
INSERT INTO "kept_files" VALUES(1,5,1,X'616C6C',X'2E6D756C6C6967616E2D6B6570742F616C6C2E6265666F72652D312E3631396531643866','other',1,NULL,0);
INSERT INTO "kept_files" VALUES(1,3,1,X'6F75742F7A',X'2E6D756C6C6967616E2D6B6570742F7A2E72656D6F7665642D312E3662623130366538','removed',1,NULL,0);
CREATE TABLE manifests (
    run_id   INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    id       INTEGER NOT NULL,  -- A digest of the contents, so that a table's rows share one.
    contents TEXT NOT NULL,     -- JSON: the files that a job reads and runs, and the settings that choose its software.
    PRIMARY KEY (run_id, id)
);
INSERT INTO "manifests" VALUES(1,-3901449042037082148,'{"files": {"work.sh": [32, 1798795081087012157, "58a6f2dfa0f6198492167820d2bb4d7683e036decd1664390c6c9859ba8bf958", true], "in/x": [2, 1798795081087346605, "73cb3858a687a8494ca3323053016282f3dad39d42cf62ca4e79dda2aac7d9ac", true]}, "software": {}}');
INSERT INTO "manifests" VALUES(1,-1046568555282994292,'{"files": {"work.sh": [32, 1798795081087012157, "58a6f2dfa0f6198492167820d2bb4d7683e036decd1664390c6c9859ba8bf958", true], "in/y": [2, 1798795081087447474, "3bb2abb69ebb27fbfe63c7639624c6ec5e331b841a5bc8c3ebc10b9285e90877", true]}, "software": {}}');
INSERT INTO "manifests" VALUES(1,6646567396924832395,'{"files": {"work.sh": [32, 1798795081087012157, "58a6f2dfa0f6198492167820d2bb4d7683e036decd1664390c6c9859ba8bf958", true], "in/z": [2, 1798795081087532513, "c865f6c5ab8d1b0bcd383a5e1e3879d22681c96bf462c269b7581d523fbe70ab", true]}, "software": {}}');
CREATE TABLE outputs (
    run_id      INTEGER NOT NULL,
    job_id      INTEGER NOT NULL,
    path        BLOB NOT NULL,
    maker       INTEGER NOT NULL,  -- Equal for the same job in each run of the same file.
    claim       TEXT,              -- How the attempt that holds it began, if one does.
    contents    TEXT,              -- JSON: each file's size and time, if the job is known to have made them all.
    overwritten INTEGER NOT NULL,  -- By another job.
    PRIMARY KEY (run_id, job_id, path)
) WITHOUT ROWID;
INSERT INTO "outputs" VALUES(1,1,X'6F75742F78',-8804094455506290440,NULL,'{"": [2, 1798795081686023363]}',0);
INSERT INTO "outputs" VALUES(1,2,X'6F75742F79',2307317723062110881,NULL,'{"": [2, 1798795081703326188]}',0);
INSERT INTO "outputs" VALUES(1,3,X'6F75742F7A',601750497975168867,NULL,'{"": [2, 1798795081729766597]}',0);
INSERT INTO "outputs" VALUES(1,4,X'64',5309747098796495792,NULL,'{"\u00e9": [6, 1798795081689572027]}',0);
INSERT INTO "outputs" VALUES(1,5,X'616C6C',5704721959940561696,NULL,'{"": [4, 1798795082155502588]}',0);
INSERT INTO "outputs" VALUES(1,6,X'70',5512756941352627022,NULL,NULL,0);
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
, variables TEXT NOT NULL DEFAULT '{}', superseded INTEGER NOT NULL DEFAULT 0);
INSERT INTO "runs" VALUES(1,'jobs','file -ae59b8109e6ef9e','{"directory": "..", "file": "jobs.yaml", "resources": {}}',NULL,'failed',1.79879508163901305202e+09,1.79879508209008193014e+09,1.79879508216185092931e+09,0,0,1,'{"spot": {"name": "spot", "backend": "local", "spot": true, "price": {"cpu": 36.0, "memory": 0.0, "gpu": 0.0, "machine": 0.0}, "max": {}, "max_wait": null, "max_running": null, "launch_interval": null, "settings": {}, "submit_ahead": false}, "regular": {"name": "regular", "backend": "local", "spot": false, "price": {"cpu": 108.0, "memory": 0.0, "gpu": 0.0, "machine": 0.0}, "max": {}, "max_wait": null, "max_running": null, "launch_interval": null, "settings": {}, "submit_ahead": false}}',2,NULL,NULL,NULL,NULL,'{"GREETING": -2813159901840088457}',0);
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_identity ON runs (identity);
CREATE INDEX jobs_by_run ON jobs (run_id);
CREATE INDEX notable_jobs ON jobs (run_id) WHERE state IN ('failed', 'held', 'cancelled') OR stale NOT NULL OR removed;
CREATE UNIQUE INDEX one_live_attempt_a_job ON attempts (job_id) WHERE ended IS NULL;
CREATE INDEX failed_attempts ON attempts (job_id) WHERE cause NOT NULL;
CREATE INDEX hooks_by_run ON hooks (run_id);
CREATE INDEX hooks_by_job ON hooks (job_id);
CREATE INDEX current_outputs ON outputs (path, run_id) WHERE NOT overwritten;
CREATE INDEX claimed_outputs ON outputs (path) WHERE claim NOT NULL;
CREATE INDEX overwritten_outputs ON outputs (run_id) WHERE overwritten;
CREATE INDEX kept_files_by_job ON kept_files (run_id, job_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',1);
COMMIT;
