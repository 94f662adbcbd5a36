// Decoding the run that page.py put into the page, and adding what several sections need to know of it.
// An attempt's times are seconds since the run started.

// Related causes share a colour and differ in texture, so that few colours have to be told apart.
const CAUSES = {
  preempted: { meaning: "The machine was taken back" },
  node: { meaning: "The machine was faulty", texture: "striped" },
  capacity: { meaning: "No machine could be had", texture: "barred" },
  memory: { meaning: "Out of memory" },
  gpu_memory: { meaning: "Out of accelerator memory", texture: "striped" },
  disk: { meaning: "Out of disk", texture: "barred" },
  timeout: { meaning: "Hit its time limit" },
  transient: { meaning: "A passing fault of a service or the network" },
  unknown: { meaning: "Nothing says why", texture: "barred" },
  error: { meaning: "The program reported its own failure" },
  config: { meaning: "A person must fix something", texture: "striped" },
  cancelled: { meaning: "Its owner stopped it", texture: "striped" },
};
const OUTCOMES = ["succeeded", "running", "queued", ...Object.keys(CAUSES)];
const STATES_BY_URGENCY = [
  "failed",
  "held",
  "cancelled",
  "running",
  "queued",
  "blocked",
  "waiting",
  "succeeded",
  "removed",
];

const isFailure = (attempt) => attempt.outcome in CAUSES;
const stateName = (state) => (state === "failed" ? "gave up" : state);
const sumOf = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const maxOf = (items, measure) => items.reduce((top, item) => Math.max(top, measure(item)), -Infinity);
const minOf = (items, measure) => -maxOf(items, (item) => -measure(item));
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** Returns a Map from each key to its items, in the order in which the keys first appear. */
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** Decodes gzipped JSON from base64. */
async function decodeData(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Gives a job its totals, and each of its attempts a number, a run time and the span (`from`, `to`) of its bar. */
function addDerivedFields(job, now) {
  job.specName = job.table ?? job.name;
  job.attempts.forEach((attempt, position) => {
    attempt.job = job;
    attempt.number = position + 1;
    // An attempt that never started is drawn for as long as it waited.
    attempt.from = attempt.started ?? attempt.created;
    attempt.to = Math.max(attempt.from, attempt.ended ?? now);
    attempt.runTime = attempt.started === undefined ? 0 : attempt.to - attempt.from;
  });
  job.runTime = sumOf(job.attempts, (attempt) => attempt.runTime);
  job.cost = sumOf(job.attempts, (attempt) => attempt.cost ?? 0);
  job.peak = Math.max(
    0,
    maxOf(job.attempts, (attempt) => attempt.peak ?? 0),
  );
}

const run = await decodeData(document.getElementById("data").textContent);
for (const job of run.jobs) addDerivedFields(job, run.takenAt - run.startedAt);
run.attempts = run.jobs.flatMap((job) => job.attempts);
for (const change of run.changes) {
  change.jobs = (change.jobs ?? []).map((position) => run.jobs[position]);
  for (const job of change.jobs) (job.changes ??= []).push(change);
}
const jobsByState = groupBy(run.jobs, (job) => job.state);

// What was spent is shown as run time if there are no prices, or if the money is too little to tell anything.
const MIN_COST_TO_SHOW_MONEY = 0.1;
const totalCost = sumOf(run.jobs, (job) => job.cost);
const isInMoney = totalCost >= MIN_COST_TO_SHOW_MONEY;
const amountSpent = isInMoney ? (attempt) => attempt.cost ?? 0 : (attempt) => attempt.runTime;
const amountWasted = (attempt) => (attempt.wasted ? amountSpent(attempt) : 0);
const formatSpent = isInMoney ? formatMoney : formatDuration;
const isUnpriced = (attempt) => attempt.cost === undefined && attempt.runTime > 0;
const isRunning = (attempt) => attempt.outcome === "running";
