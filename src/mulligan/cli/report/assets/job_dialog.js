// The dialog that shows one job's attempts: where each ran, what ended it, and what was decided.

const REFUND_EXPLANATIONS = {
  outage: "It was part of an outage, so it spent no budget.",
  node: "Its node was failing other jobs too, so it spent no budget.",
  sizing: "`memory: auto` gave it too little, so it spent no budget.",
  progress: "It saved progress, so it counts only towards `max_attempts`.",
};
const AMOUNT_FORMATTERS = { memory: formatSize, time: formatDuration, disk: formatSize, gpu_memory: formatSize };

const jobDialog = byId("job-dialog");
jobDialog.onclick = (event) => event.target === jobDialog && jobDialog.close();

const jobLink = (job) => linkButton(job.name, () => openJob(job));

/** Opens the dialog for a job, scrolled to the attempt `chosen` if one is given. */
function showJobDialog(job, chosen) {
  const close = el("button", { onclick: () => jobDialog.close(), autofocus: true }, "Close");
  const attempts = el("ol.attempts", job.attempts.map(attemptItem));
  const last = chosen ?? job.attempts.findLast((attempt) => attempt.started !== undefined);
  const title = el(
    "div",
    el("h2", { id: "job-dialog-name" }, job.name),
    el("p", stateLabel(job.state), describeTotals(job)),
  );
  const log = last && [el("h3", `The whole log of attempt ${last.number}`), copyableCommand(logCommand(last))];
  setChildren(jobDialog, el("article", el("header", title, close), jobRemarks(job), attempts, log));
  if (!jobDialog.open) jobDialog.showModal();
  jobDialog.scrollTop = 0;
  if (chosen) attempts.children[chosen.number - 1].scrollIntoView({ block: "nearest" });
}

/** Returns the job's number of attempts, run time and cost, to follow its state. */
function describeTotals(job) {
  if (!job.attempts.length) return " · no attempts";
  const cost = job.cost && formatMoney(job.cost);
  return ` · ${joinWithDots(plural(job.attempts.length, "attempt"), formatDuration(job.runTime), cost)}`;
}

/** Returns the callouts above the attempts: the job's note, advice, staleness and failed hook. */
function jobRemarks(job) {
  const fatalAttempt = job.state === "failed" && !job.couldNotLaunch && job.attempts.at(-1);
  const remarks = [
    job.note && `${capitalize(job.note)}.`,
    fatalAttempt?.advice && [el("span.evidence.brief", fatalAttempt.evidence), withCode(fatalAttempt.advice)],
    ...(job.changes ?? []).map((change) => [
      "Next time, ask for ",
      describeSetting(change),
      el("span.reason", withCode(change.reason)),
    ]),
    job.stale && `It is stale: ${job.stale}.`,
    job.state === "removed" && "It is no longer in the jobs file.",
    job.lastFailedHook && `Its ${job.lastFailedHook}.`,
  ];
  return remarks.filter(Boolean).map((remark) => el("p.callout", remark));
}

/** Words what a suggestion asks for. A guess comes after what is known, so that it does not look certain. */
function describeSetting({ setting, moreThan }) {
  const code = setting && el("code", setting);
  return moreThan ? [`more than ${moreThan}`, code && [". Try ", code]] : code;
}

/** Returns the list item for one attempt: its outcome, its evidence and a table of facts. */
function attemptItem(attempt) {
  const { started, created, cost, peak, lesson, decision, refund, grown } = attempt;
  const given = Object.entries(attempt.resources).map(
    ([name, amount]) => `${name}: ${(AMOUNT_FORMATTERS[name] ?? String)(amount)}`,
  );
  const waited = started - created >= 1 && `queued for ${formatDuration(started - created)}`;
  const facts = {
    Decision: decision && withCode(capitalize(decision)),
    Refund: refund && withCode(REFUND_EXPLANATIONS[refund] ?? refund),
    Lesson: lesson && withCode(`Launched ${lesson}`),
    Where: joinWithDots(attempt.pool, attempt.node),
    When: joinWithDots(formatTime.moment(run.startedAt + attempt.from), waited),
    Given: given.join(", "),
    Grew: grown?.map(({ at, change }) => el("div", `After ${formatDuration(Math.max(0, at - started))}, ${change}`)),
    Result: joinWithDots(
      attempt.exit !== undefined && `exit status ${attempt.exit}`,
      peak && `peak memory ${formatSize(peak)}`,
    ),
    Then: attempt.number === attempt.job.budgetsResetAfter && "Granted fresh budgets",
  };
  const took = el("span.quiet", joinWithDots(describeDuration(attempt), cost && formatMoney(cost)));
  return el(
    "li",
    el("h3", el("span.ordinal", attempt.number), outcomeLabel(attempt.outcome), took),
    attempt.evidence && el("p.evidence", attempt.evidence),
    attempt.logEnd && logEnd(attempt),
    el(
      "dl",
      Object.entries(facts).map(([name, value]) => value && [el("dt", name), el("dd", value)]),
    ),
  );
}

/** Returns the last lines of a failed attempt's log. Only those of the job's last failure are shown at first. */
function logEnd(attempt) {
  const open = attempt === attempt.job.attempts.findLast((other) => other.logEnd);
  const lines = attempt.logEnd.split("\n").map((line) => el("div", line || " "));
  return el("details.log", { open }, el("summary", "The end of its log"), el("div.lines", lines));
}

/** Says how long an attempt ran or, if it never started, how long it waited. */
function describeDuration(attempt) {
  return attempt.started === undefined
    ? `waited ${formatDuration(attempt.to - attempt.from)}`
    : formatDuration(attempt.runTime);
}

/** Returns the command line that prints an attempt's log. */
function logCommand({ job, number: attemptNumber }) {
  const separator = job.name.startsWith("-") ? "-- " : "";
  return `${run.commands.logs} --attempt ${attemptNumber} ${separator}${shellQuote(job.name)}`;
}
