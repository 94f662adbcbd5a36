// Starting the page.

showSummary();
byId("loading").remove();
byId("details").hidden = !run.jobs.length;
document.querySelector("main").hidden = false;

// The summary of a large run need not wait for its charts.
await new Promise((resolve) => setTimeout(resolve));
sectionRenderers.push(showTimeline, showFailures, showSpending, showMemory, showJobs);
setUpNavigation();
setUpFilters();
setUpTimeline();
applyFilters(view.filters);
