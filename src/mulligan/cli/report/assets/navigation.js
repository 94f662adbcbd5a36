// The browser's history. Each choice of filters and each job's story is an entry, so that Back returns to the last.

const FIRST_VIEW = { filters: {} };
const views = new Map(); // By the id in the entry. They hold jobs, which an entry cannot.
let view = FIRST_VIEW;

/** Makes a new entry and shows it. `next` has any of `filters`, a `job` with its chosen `attempt`, and `isSearch`. */
function visit(next) {
  const id = Math.random();
  views.set(id, { filters: view.filters, ...next });
  // The letters of one search share an entry.
  if (next.isSearch && view.isSearch) history.replaceState(id, "");
  else history.pushState(id, "");
  showView(views.get(id));
}

function showView(next) {
  const previous = view;
  view = next;
  if (view.filters !== previous.filters) applyFilters(view.filters);
  if (view.job) showJobDialog(view.job, view.attempt);
  else jobDialog.close();
}

const openJob = (job, attempt) => visit({ job, attempt });

function setUpNavigation() {
  addEventListener("popstate", ({ state }) => showView(views.get(state) ?? FIRST_VIEW));
  jobDialog.onclose = () => view.job && !jobDialog.open && history.back();
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      visit({});
      scrollToSection(link.hash.slice(1));
    };
  }
}

/** Scrolls to a section and moves the focus there, as a link to it would. */
function scrollToSection(id) {
  byId(id).tabIndex = -1;
  byId(id).focus({ preventScroll: true });
  byId(id).scrollIntoView();
}
