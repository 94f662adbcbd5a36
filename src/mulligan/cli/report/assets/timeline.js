// The timeline's legend, zoom, pointer and keys.

const canvas = document.querySelector("#plot canvas");
const MIN_VIEW_SECONDS = 0.05;
const MIN_DRAG_PIXELS = 6;
const timeline = {
  attempts: [],
  cause: "",
  fit: [0, 1], // The span of the selected attempts.
  whole: [0, 1], // The span within which the view can move.
  view: [0, 1],
  isZoomed: false,
  layout: null,
  current: null,
  width: 0,
};
const attemptsByStart = run.attempts.toSorted((a, b) => a.from - b.from);

function spanOf(attempts) {
  const from = minOf(attempts, (attempt) => attempt.from);
  const to = maxOf(attempts, (attempt) => attempt.to);
  return [from, Math.max(to, from + MIN_VIEW_SECONDS)];
}

/** Shows the selected jobs. A zoom is kept, unless it is for other jobs and would hide all of these. */
function showTimeline({ jobs, attempts, cause }) {
  const chosen = new Set(jobs);
  byId("chart").hidden = byId("zoom").hidden = !attempts.length;
  timeline.attempts = attemptsByStart.filter((attempt) => chosen.has(attempt.job));
  if (!attempts.length) return setChildren(byId("timeline-note"), "No attempts.");
  const [from, to] = timeline.view;
  const isInView = (attempt) => attempt.to >= from && attempt.from <= to;
  const keepsZoom = timeline.isZoomed && (cause !== timeline.cause || attempts.some(isInView));
  Object.assign(timeline, { cause, fit: spanOf(attempts) });
  showLegend(attempts, cause);
  if (!keepsZoom) return fitView();
  timeline.whole = spanOf(run.attempts);
  setView(from, to);
}

function fitView() {
  timeline.whole = timeline.fit;
  setView(...timeline.fit);
}

/** Lists the outcomes with their counts. Choosing a cause filters by it. */
function showLegend(attempts, cause) {
  const groups = groupBy(attempts, (attempt) => attempt.outcome);
  function entry(outcome) {
    const content = [outcomeLabel(outcome), el("span.quiet", formatCount(groups.get(outcome).length))];
    const onclick = () => {
      controls.cause.value = outcome === cause ? "" : outcome;
      visit({ filters: readFilters() });
      byId(`legend-${outcome}`)?.focus({ preventScroll: true });
    };
    const properties = { id: `legend-${outcome}`, ariaPressed: String(outcome === cause), onclick };
    return outcome in CAUSES ? el("button", properties, content) : el("span", content);
  }
  setChildren(byId("legend"), OUTCOMES.filter((outcome) => groups.has(outcome)).map(entry));
}

/** Shows the span between two times, moved or shortened to stay within the run. */
function setView(from, to) {
  const [first, last] = timeline.whole;
  const span = clamp(to - from, MIN_VIEW_SECONDS, last - first);
  const start = clamp(from, first, last - span);
  timeline.view = [start, start + span];
  const isWhole = span >= (last - first) * 0.999;
  timeline.isZoomed = !isWhole;
  for (const id of ["earlier", "later", "zoom-out", "zoom-reset"]) byId(id).ariaDisabled = String(isWhole);
  drawTimeline();
}

function drawTimeline() {
  if (!timeline.attempts.length) return;
  timeline.width = canvas.clientWidth;
  timeline.layout = layOutTimeline(timeline.attempts, ...timeline.view, timeline.width);
  paintTimeline(canvas, timeline.layout, timeline.cause);
  const sampled = timeline.layout.isSampled && " Crowded bands show a sample: filter to see every attempt.";
  setChildren(byId("timeline-note"), "Choose a bar for its job's story.", sampled);
  selectAttempt(null);
}

/** Multiplies the visible span by `factor`, around the selected attempt or else the middle. */
function zoom(factor) {
  const [from, to] = timeline.view;
  const { current } = timeline;
  const middle = current ? (Math.max(from, current.from) + Math.min(to, current.to)) / 2 : (from + to) / 2;
  setView(middle - ((to - from) * factor) / 2, middle + ((to - from) * factor) / 2);
  selectAttempt(current);
}

/** Moves the view by a share of its width. */
function pan(share) {
  const [from, to] = timeline.view;
  setView(from + share * (to - from), to + share * (to - from));
}

/** Outlines an attempt's bar and shows its tooltip, or with null clears both. */
function selectAttempt(attempt) {
  const cursor = byId("cursor");
  const tip = byId("tip");
  timeline.current = attempt;
  cursor.hidden = !attempt;
  canvas.style.cursor = attempt ? "pointer" : "";
  if (!attempt) return setChildren(tip);
  const { x, y, w, h } = timeline.layout.box(attempt);
  const facts = joinWithDots(`attempt ${attempt.number}`, describeDuration(attempt), attempt.pool, attempt.node);
  setChildren(
    tip,
    el("strong", attempt.job.name),
    el("p", outcomeLabel(attempt.outcome), el("span.quiet", ` · ${facts}`)),
    attempt.evidence && el("p.evidence.brief", attempt.evidence),
  );
  Object.assign(cursor.style, { left: `${x}px`, top: `${y}px`, width: `${w}px`, height: `${h}px` });
  tip.style.left = `${clamp(x, 0, timeline.width - tip.offsetWidth)}px`;
  const fitsBelow = canvas.getBoundingClientRect().top + y + h + tip.offsetHeight + 8 < innerHeight;
  tip.style.top = `${fitsBelow ? y + h + 8 : y - tip.offsetHeight - 8}px`;
}

/** Selects the next or previous attempt in the band (`along`), or one in the band below or above (`across`). */
function moveSelection(along, across) {
  const { current } = timeline;
  const { bands } = timeline.layout;
  if (!current) return selectAttempt(bands[0]?.attempts[0]);
  const { attempts } = bands[bands.indexOf(current.band) + across] ?? current.band;
  const beside = attempts.find((attempt) => attempt.from >= current.from) ?? attempts.at(-1);
  selectAttempt(
    across || !attempts.includes(current) ? beside : (attempts[attempts.indexOf(current) + along] ?? current),
  );
  byId("cursor").scrollIntoView({ block: "nearest" });
}

const KEY_ACTIONS = {
  ArrowLeft: () => moveSelection(-1, 0),
  ArrowRight: () => moveSelection(1, 0),
  ArrowUp: () => moveSelection(0, -1),
  ArrowDown: () => moveSelection(0, 1),
  Enter: () => timeline.current && openJob(timeline.current.job, timeline.current),
  Escape: () => selectAttempt(null),
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
};

/** Makes hovering select an attempt, clicking open its job, and dragging zoom in. */
function setUpPointer() {
  const brush = byId("brush");
  const attemptUnder = (event) => attemptNear(timeline.layout, event.offsetX, event.offsetY);
  let anchor = null; // Where the pointer went down.
  const dragged = (event) => anchor !== null && Math.abs(event.offsetX - anchor) >= MIN_DRAG_PIXELS;
  canvas.onpointerdown = (event) => {
    anchor = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    brush.hidden = !dragged(event);
    selectAttempt(brush.hidden ? attemptUnder(event) : null);
    const x = clamp(event.offsetX, 0, timeline.width);
    Object.assign(brush.style, { left: `${Math.min(anchor, x)}px`, width: `${Math.abs(anchor - x)}px` });
  };
  canvas.onpointerup = (event) => {
    if (dragged(event)) setView(...[anchor, event.offsetX].sort((a, b) => a - b).map(timeline.layout.timeAt));
    // The dialog waits for the click that follows a tap, which would otherwise close it again.
    else if (anchor !== null) canvas.onclick = () => open(attemptUnder(event));
  };
  canvas.onlostpointercapture = () => {
    anchor = null;
    brush.hidden = true;
  };
  canvas.onpointerleave = () => selectAttempt(null);
  function open(attempt) {
    canvas.onclick = null;
    if (attempt) openJob(attempt.job, attempt);
  }
}

function setUpTimeline() {
  setUpPointer();
  canvas.onkeydown = (event) => {
    if (!(event.key in KEY_ACTIONS) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    KEY_ACTIONS[event.key]();
  };
  canvas.onblur = () => jobDialog.open || selectAttempt(null);
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("earlier").onclick = () => pan(-0.5);
  byId("later").onclick = () => pan(0.5);
  byId("zoom-reset").onclick = fitView;
  addEventListener("resize", () => canvas.clientWidth === timeline.width || drawTimeline());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawTimeline);
}
