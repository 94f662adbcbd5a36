// The first screen: what finished, what gave up and why, what it cost, and what to change.

const MAX_HOLDS_SHOWN = 3;
const UNENDED_STATE_NAMES = { running: "still running", unfinished: "unfinished" };

const countInState = (state) => jobsByState.get(state)?.length ?? 0;

function showSummary() {
  setChildren(
    byId("headline"),
    el("h1", el("span", run.name), stateLabel(run.state, UNENDED_STATE_NAMES[run.state] ?? run.state)),
    el("p.quiet", joinWithDots(`Started ${formatTime.full(run.startedAt)}`, describeElapsed())),
    progressBar(),
    runNotices().map((notice) => el("div.callout", notice)),
  );
  setChildren(byId("figures"), keyFigures());
  setChildren(byId("gave-up"), el("h2", "What gave up"), gaveUpSection());
  setChildren(byId("changes"), el("h2", "What to change"), changesSection());
  setChildren(byId("written"), `on ${formatTime.full(run.takenAt)}.`);
}

const describeElapsed = () =>
  run.state in UNENDED_STATE_NAMES ? `${formatDuration(run.elapsed)} so far` : `took ${formatDuration(run.elapsed)}`;

/** Returns a bar that is divided by state, and a link to the jobs in each state. */
function progressBar() {
  const otherStates = STATES_BY_URGENCY.filter((state) => state !== "succeeded" && state !== "removed");
  const states = ["succeeded", ...otherStates].filter(countInState);
  const part = (state) =>
    el(`span.${state}.${state === "failed" ? "striped" : "plain"}`, { style: { flexGrow: countInState(state) } });
  const label = (state) =>
    linkButton(stateLabel(state, `${formatCount(countInState(state))} ${stateName(state)}`), () => listJobs({ state }));
  return states.length
    ? [el("div.progress", states.map(part)), el("p.states", states.map(label))]
    : note("This run has no jobs.");
}

/** Says why these jobs, which belong to one table and share a reason, are held. */
function describeHold(jobs) {
  const [{ name, table, note: reason }] = jobs;
  return [el("strong", `Held: ${table ? `${plural(jobs.length, "row")} of ${table}` : name}`), `, since ${reason}.`];
}

/** Returns the callouts for a missing controller, paused launches, held or stale jobs, and failed hooks. */
function runNotices() {
  const stale = run.jobs.filter((job) => job.stale && job.state === "succeeded");
  const held = groupBy(jobsByState.get("held") ?? [], (job) => `${job.specName} ${job.note}`);
  const idle = "No controller is driving this run, so attempts may have ended since. To see how to continue:";
  return [
    run.state === "unfinished" && [idle, copyableCommand(run.commands.status)],
    run.notice && withCode(run.notice),
    ...[...held.values()].slice(0, MAX_HOLDS_SHOWN).map(describeHold),
    stale.length && [
      `${plural(stale.length, "job")} succeeded, but changed since and did not run again:`,
      jobLinks(stale),
    ],
    run.failedHooks && `${plural(run.failedHooks, "hook")} failed.`,
  ].filter(Boolean);
}

/** Returns the four large figures: successes, jobs saved by a retry, cost and waste. */
function keyFigures() {
  const figure = (name, value, detail) => el("div", el("dt", name), el("dd.value", value), el("dd.quiet", detail));
  const total = sumOf(run.attempts, amountSpent);
  const lost = sumOf(run.attempts, amountWasted);
  const rescued = (jobsByState.get("succeeded") ?? []).filter((job) => job.attempts.some(isFailure)).length;
  const jobs = run.jobs.length - countInState("removed");
  const unpriced = totalCost > 0 && run.attempts.some(isUnpriced) ? ", some unpriced" : "";
  const measure = isInMoney ? "cost" : "run time";
  const timeLost = sumOf(run.attempts, (attempt) => (attempt.wasted ? attempt.runTime : 0));
  return [
    figure("Succeeded", formatCount(countInState("succeeded")), `of ${plural(jobs, "job")}`),
    figure(
      "Saved by a retry",
      formatCount(rescued),
      `${plural(run.attempts.filter(isFailure).length, "attempt")} failed`,
    ),
    figure(
      capitalize(measure) + (run.attempts.some(isRunning) ? " so far" : ""),
      formatSpent(total),
      joinWithDots(
        `over ${plural(run.attempts.length, "attempt")}${unpriced}`,
        !isInMoney && totalCost && formatMoney(totalCost),
      ),
    ),
    figure(
      "Wasted on failures",
      formatSpent(lost),
      joinWithDots(
        `${formatPercent(lost, total)} of the ${measure}`,
        isInMoney && timeLost && formatDuration(timeLost),
      ),
    ),
  ];
}

/** Returns an item for each group of jobs that gave up in the same way, and the command that retries them. */
function gaveUpSection() {
  const again = () => (run.commands.retry ? copyableCommand(run.commands.retry) : el("span", "run its program again"));
  const retryHint = (why) => el("div.next", el("span.quiet", why), again());
  if (!run.gaveUp.length) {
    const nothing = note(run.state in UNENDED_STATE_NAMES ? "Nothing so far." : "Nothing.");
    return [nothing, countInState("cancelled") > 0 && retryHint("Run what was cancelled:")];
  }
  const failedByName = new Map(jobsByState.get("failed").map((job) => [job.name, job]));
  const adviceGiven = new Set();
  function adviceIfNew({ advice }) {
    if (!advice || adviceGiven.has(advice)) return null;
    adviceGiven.add(advice);
    return el("p", withCode(advice));
  }
  const item = (group) =>
    el(
      "li",
      el(
        "h3",
        outcomeLabel(group.cause),
        el("span.quiet", joinWithDots(plural(group.jobs.length, "job"), withoutGiveUpPrefix(group.decision))),
      ),
      group.evidence && el("p.evidence.brief", group.evidence),
      adviceIfNew(group),
      jobLinks(group.jobs.map((name) => failedByName.get(name))),
    );
  return [pagedList("ul.items", run.gaveUp, item, 3, 10), retryHint("Once fixed:")];
}

/** Shortens a decision for the section "What gave up", whose heading already says so. */
const withoutGiveUpPrefix = (decision) => decision?.replace(/^give up: /, "");

/** Returns the suggestions of changes.py, each with a link to its job or table. */
function changesSection() {
  function subject({ specName, jobs, isForSomeRows }) {
    const table = jobs[0]?.table;
    if (jobs.length === 1 && (isForSomeRows || !table)) return jobLink(jobs[0]);
    if (!isForSomeRows) return linkButton(specName, () => listJobs({ table: specName }));
    return linkButton(`${plural(jobs.length, "row")} of ${specName}`, () => listJobs({ group: jobs }));
  }
  const item = (change) =>
    el(
      "li",
      el("h3", `${change.action} `, change.specName && [subject(change), " to "], describeSetting(change)),
      el("p.quiet", withCode(change.reason)),
    );
  if (run.changes.length) return pagedList("ul.items", run.changes, item, 4, 10);
  return note(
    run.gaveUp.length ? "Only what gave up. No size or setting stands out." : "No size or setting stands out.",
  );
}
