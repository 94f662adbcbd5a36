// What was spent, and how much of it on attempts that failed.

function showSpending({ attempts }) {
  const total = sumOf(attempts, amountSpent);
  const lost = sumOf(attempts, amountWasted);
  const heading = el("h2", isInMoney ? "Cost and waste" : "Run time and waste");
  const hasStarted = attempts.some((attempt) => attempt.started !== undefined);
  if (!hasStarted) return setChildren(byId("spending"), heading, note("No attempt is known to have started."));
  const unpriced = attempts.filter(isUnpriced).length;
  const running = attempts.filter(isRunning).length;
  const savedProgress = attempts.some((attempt) => isFailure(attempt) && !attempt.wasted);
  const waste = lost ? `${formatSpent(lost)} (${formatPercent(lost, total)})` : "none";
  const summary = note(
    `Of ${formatSpent(total)}, failures wasted ${waste}.`,
    savedProgress && " Those that saved progress are not counted as waste.",
    running > 0 && ` This includes ${plural(running, "attempt")} still running.`,
    isInMoney && unpriced > 0 && ` This leaves out ${plural(unpriced, "attempt")} on pools with no price.`,
    !run.hasPrices && withCode(" Give each pool a `price:` to see this in money."),
  );
  const breakdowns = [
    breakdown("By outcome", attempts, (attempt) => attempt.outcome, outcomeLabel),
    breakdown("By table or job", attempts, (attempt) => attempt.job.specName, String),
    breakdown("By pool", attempts, (attempt) => attempt.pool, String),
  ];
  setChildren(byId("spending"), heading, summary, el("div.breakdowns", breakdowns));
}

/** Returns a card with a bar for each group of attempts, starting with the one that spent most. */
function breakdown(title, attempts, keyOf, label) {
  const rows = [...groupBy(attempts, keyOf)].map(([key, members]) => ({
    key,
    members,
    total: sumOf(members, amountSpent),
  }));
  rows.sort((a, b) => b.total - a.total);
  function row({ key, members, total }) {
    const lost = sumOf(members, amountWasted);
    const share = lost > 0 && label !== outcomeLabel && el("span.quiet", `${formatPercent(lost, total)} wasted`);
    return el(
      "li",
      el("p", el("span.name", label(key)), share, el("span", formatSpent(total))),
      stackedBar(members, rows[0].total),
    );
  }
  return el(
    "div.card",
    el("h3", title),
    pagedList(
      "ul.bars",
      rows.filter(({ total }) => total > 0),
      row,
      7,
    ),
  );
}

/** Returns a bar that is divided by outcome. `full` is the amount that would fill its width. */
function stackedBar(attempts, full) {
  const groups = groupBy(attempts, (attempt) => attempt.outcome);
  function part(outcome) {
    const amount = sumOf(groups.get(outcome) ?? [], amountSpent);
    if (!amount) return null;
    const element = Object.assign(swatch(outcome), { title: `${outcome}: ${formatSpent(amount)}` });
    element.style.width = `${(100 * amount) / full}%`;
    return element;
  }
  return el("div.bar", OUTCOMES.map(part));
}
