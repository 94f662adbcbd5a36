// The filters, which choose the jobs that the sections below the summary show.

const TYPING_DELAY_MS = 120;

const controls = { name: byId("by-name"), table: byId("by-table"), cause: byId("by-cause"), state: byId("by-state") };
const sectionRenderers = [];

/** Fills the filters' menus with the values that occur in this run, and listens to them. */
function setUpFilters() {
  const outcomes = new Set(run.attempts.map((attempt) => attempt.outcome));
  addOptions(controls.table, [...new Set(run.jobs.map((job) => job.table))].filter(Boolean), printable);
  addOptions(
    controls.cause,
    Object.keys(CAUSES).filter((cause) => outcomes.has(cause)),
    String,
  );
  addOptions(
    controls.state,
    STATES_BY_URGENCY.filter((state) => jobsByState.has(state)),
    stateName,
  );
  let typingTimer;
  byId("filters").oninput = (event) => {
    clearTimeout(typingTimer);
    if (event.target === controls.name) typingTimer = setTimeout(search, TYPING_DELAY_MS);
    else visit({ filters: readFilters() });
  };
  byId("clear").onclick = () => {
    visit({ filters: {} });
    controls.name.focus({ preventScroll: true });
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === controls.name || jobDialog.open) return;
    event.preventDefault();
    controls.name.focus();
  });
}

/** Adds values to a menu, or hides the menu if there are none. */
function addOptions(select, values, label) {
  for (const value of values) select.add(new Option(label(value), value));
  select.hidden = !values.length;
}

/** Returns the filters as the controls have them. `group` is a list of alike jobs, which no control can express. */
function readFilters() {
  const values = Object.entries(controls).map(([name, control]) => [name, control.value]);
  return { group: view.filters.group, ...Object.fromEntries(values) };
}

/** Applies what has been typed, and brings the jobs that it finds into sight. */
function search() {
  visit({ filters: readFilters(), isSearch: true });
  if (controls.name.value.trim()) byId("jobs").scrollIntoView();
}

/** Replaces all the filters, and scrolls to the list of jobs. */
function listJobs(filters) {
  visit({ filters });
  scrollToSection("jobs");
}

/** Returns a test for the names that contain the text, or that match it as a glob, as they do on the command line. */
function nameMatcher(text) {
  const lowerCase = text.toLowerCase();
  const pattern = lowerCase.replace(/\*+|\?|\[!?[^\]]+\]|[^\w\s]/g, (part) => {
    if (part[0] === "*") return ".*";
    if (part === "?") return ".";
    return part.length === 1 ? `\\${part}` : part.replace(/[\\^]/g, "\\$&").replace("[!", "[^");
  });
  let glob = null;
  try {
    glob = new RegExp(`^${pattern}$`, "s");
  } catch {
    // A range such as [z-a] matches nothing.
  }
  return (name) => name.toLowerCase().includes(lowerCase) || glob?.test(name.toLowerCase());
}

/** Returns links to the first few jobs, and one that lists them all. */
function jobLinks(jobs, shown = 3) {
  const rest = jobs.length - shown;
  const more = rest > 0 && linkButton(`and ${formatCount(rest)} more`, () => listJobs({ group: jobs }));
  return el("p.links", jobs.slice(0, shown).map(jobLink), more);
}

/** Selects the jobs that match the filters, and redraws the controls and every section with them. */
function applyFilters({ group, ...values }) {
  for (const [key, control] of Object.entries(controls)) {
    if (control.value !== (values[key] ?? "")) control.value = values[key] ?? "";
  }
  const { table, cause = "", state } = values;
  const name = controls.name.value.trim();
  const matchesName = nameMatcher(name);
  const chosenGroup = group && new Set(group);
  const jobs = run.jobs.filter(
    (job) =>
      (!chosenGroup || chosenGroup.has(job)) &&
      (!table || job.table === table) &&
      (!state || job.state === state) &&
      (!cause || job.attempts.some((attempt) => attempt.outcome === cause)) &&
      (!name || matchesName(job.name)),
  );
  const isFiltered = Boolean(name || table || cause || state || chosenGroup);
  const alike = chosenGroup ? " that are alike" : "";
  const matches = `${formatCount(jobs.length)} of ${plural(run.jobs.length, "job")}${alike}.`;
  setChildren(byId("matches"), isFiltered && matches);
  byId("clear").hidden = !isFiltered;
  const selection = { jobs, attempts: jobs.flatMap((job) => job.attempts), cause };
  keepingScrollPosition(() => sectionRenderers.forEach((show) => show(selection)));
}

/** Calls `change`, and keeps the section that is being read in view although those above it change height. */
function keepingScrollPosition(change) {
  const topOf = (section) => section.getBoundingClientRect().top;
  const reading = [...byId("details").querySelectorAll("section")].findLast(
    (section) => topOf(section) < innerHeight / 3,
  );
  const before = reading && Math.max(topOf(reading), byId("toolbar").offsetHeight);
  change();
  if (reading) scrollBy(0, topOf(reading) - before);
}
