// The list of jobs.

const MAX_SWATCHES = 8;
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
const compareAttemptCounts = (a, b) => b.attempts.length - a.attempts.length;

const COLUMNS = [
  { name: "Job", selector: "job", order: (a, b) => compareNames(a.name, b.name), cell: jobLink },
  {
    name: "State",
    selector: "standing",
    order: (a, b) =>
      STATES_BY_URGENCY.indexOf(a.state) - STATES_BY_URGENCY.indexOf(b.state) || compareAttemptCounts(a, b),
    cell: (job) => stateLabel(job.state),
  },
  { name: "Attempts", selector: "tries", order: compareAttemptCounts, cell: attemptSwatches },
  {
    name: "Run time",
    selector: "amount",
    order: (a, b) => b.runTime - a.runTime,
    cell: (job) => job.runTime && formatDuration(job.runTime),
  },
  isInMoney && {
    name: "Cost",
    selector: "amount",
    order: (a, b) => b.cost - a.cost,
    cell: (job) => job.cost && formatMoney(job.cost),
  },
  {
    name: "Peak memory",
    selector: "amount",
    order: (a, b) => b.peak - a.peak,
    cell: (job) => job.peak && formatSize(job.peak),
  },
].filter(Boolean);
let sortedBy = COLUMNS[1];

/** Returns a swatch for each of a job's latest attempts, and the causes that it met. */
function attemptSwatches({ attempts }) {
  const latest = attempts.slice(-MAX_SWATCHES).map((attempt) => attempt.outcome);
  const causes = [...new Set(attempts.filter(isFailure).map((attempt) => attempt.outcome))].join(", ");
  const label = `${plural(attempts.length, "attempt")}: ${latest.join(", ")}`;
  const swatches = el("span.swatches", { role: "img", ariaLabel: label, title: label }, latest.map(swatch));
  const earlier = attempts.length > latest.length && `${formatCount(attempts.length)} in all`;
  return attempts.length && [swatches, el("span.quiet.causes", joinWithDots(earlier, causes))];
}

/** Shows the table of jobs, which a click on a heading sorts. */
function showJobs({ jobs }) {
  const heading = el("h2", "Jobs");
  if (!jobs.length) return setChildren(byId("jobs"), heading, note("No job matches."));
  function header(column) {
    const onclick = () => {
      sortedBy = column;
      showJobs({ jobs });
      document.querySelector("[aria-sort] button").focus({ preventScroll: true });
    };
    const direction = column === COLUMNS[0] ? "ascending" : "descending";
    const ariaSort = column === sortedBy ? direction : null;
    return el(`th.${column.selector}`, { scope: "col", ariaSort }, el("button", { onclick }, column.name));
  }
  const row = (job) =>
    el(
      "tr",
      COLUMNS.map(({ selector, cell }) => el(`td.${selector}`, cell(job))),
    );
  const body = el("tbody");
  const more = addPaging(body, jobs.toSorted(sortedBy.order), row, 20, 100);
  setChildren(
    byId("jobs"),
    heading,
    el("div.card.rows", el("table", el("thead", el("tr", COLUMNS.map(header))), body), more),
  );
}
