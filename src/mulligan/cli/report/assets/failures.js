// Failed attempts, grouped by fingerprint.

/** Shows a row for each kind of failure, starting with those that ended jobs. */
function showFailures({ attempts, cause }) {
  const failures = attempts.filter((attempt) => (cause ? attempt.outcome === cause : isFailure(attempt)));
  const groups = groupBy(failures, failureKey);
  const failureGroups = [...groups.values()].map(toFailureGroup);
  failureGroups.sort((a, b) => b.fatalCount - a.fatalCount || b.attempts.length - a.attempts.length);
  const columns = el(
    "div.kind.columns",
    ["Cause", "Evidence", "Attempts", "Gave up", "Wasted"].map((name) => el("span", name)),
  );
  const kinds = plural(failureGroups.length, "kind");
  const found = `${plural(failures.length, "failed attempt")}, of ${kinds} by fingerprint.`;
  setChildren(
    byId("failures"),
    el("h2", "Failures"),
    failureGroups.length
      ? [note(found), el("div.card.rows", columns, pagedList("div", failureGroups, failureGroupRow, 8))]
      : note("No attempt failed."),
  );
}

/** Returns what alike failures share. A backend's verdict may have no fingerprint, and differ only in ids and sizes. */
const failureKey = ({ outcome, fingerprint, evidence }) =>
  `${outcome} ${fingerprint ?? evidence?.replace(/\S*\d\S*/g, "")}`;
const wasFatal = (attempt) => attempt.job.state === "failed" && attempt.number === attempt.job.attempts.length;
const toFailureGroup = (attempts) => ({ attempts, fatalCount: attempts.filter(wasFatal).length });

/** Returns the row for attempts that failed alike, which opens to show the advice and the jobs. */
function failureGroupRow({ attempts, fatalCount }) {
  // Alike failures may quote different limits, and the one that matters is that at which a job gave up.
  const { outcome, evidence, advice, fingerprint } = attempts.find(wasFatal) ?? attempts[0];
  const jobs = [...new Set([...attempts.filter(wasFatal), ...attempts].map((attempt) => attempt.job))];
  const recovered = jobs.filter((job) => job.state === "succeeded").length;
  const refunded = attempts.filter((attempt) => attempt.refund).length;
  const cell = (selector, value, unit) => el(selector, value, el("span.unit", ` ${unit}`));
  const summary = el(
    "summary.kind",
    outcomeLabel(outcome),
    el("span.evidence.brief", evidence),
    cell("span", formatCount(attempts.length), attempts.length === 1 ? "attempt" : "attempts"),
    cell(fatalCount ? "strong" : "span.quiet", formatCount(fatalCount), "gave up"),
    cell("span", formatSpent(sumOf(attempts, amountWasted)), "wasted"),
  );
  const facts = joinWithDots(
    `${formatCount(recovered)} of ${plural(jobs.length, "job")} went on to succeed`,
    refunded && `${plural(refunded, "attempt")} refunded`,
    fingerprint && `fingerprint ${fingerprint}`,
  );
  return el(
    "details",
    summary,
    el("div", advice && el("p", withCode(advice)), el("p.quiet", facts), jobLinks(jobs, 5)),
  );
}
