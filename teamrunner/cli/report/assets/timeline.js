// A lane for each member, and a bar for each call.

const MAX_ZOOM = 256;
const MAX_ROW = 24;
const TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];
const STOPS = {
  budget: "out of budget", timeout: "out of time", cancelled: "cancelled", error: "an error",
};

let zoom = 1;

const spanName = (span) =>
  span.task ? `${span.task.id}: ${span.redo ? "redo of " : ""}attempt ${span.attempt}` : ACTIVITIES[span.kind];
const spanSummary = (span) =>
  `${span.task ? ACTIVITIES[span.kind] : "Call"} by ${span.member.id}: ${outcomeOf(span)}` +
  (span.wasted && span.outcome === "ok" ? ", then turned down" : "");

function bar(span, rowHeight) {
  const look = span.wasted ? "wasted" : `${span.kind}${wentBadly(span) ? ".refused" : ""}`;
  const style = {
    left: share(span.start, run.seconds),
    width: share(span.seconds, run.seconds),
    top: `${span.row * rowHeight}px`,
    height: `${rowHeight - (rowHeight > 8 ? 3 : 1)}px`,
  };
  const labelled = rowHeight === MAX_ROW && span.seconds > run.seconds / 200;
  return h(
    `div.bar.${look}.is-${span.outcome}${labelled ? ".labelled" : ""}`,
    { role: "button", "aria-label": `${spanName(span)}. ${spanSummary(span)}`, style },
    labelled && h("span", { dir: "auto" }, span.task?.id ?? span.kind),
  );
}

// Unlike a duration this is not rounded, or the ticks of a zoomed timeline would read the same.
function moment(seconds) {
  const micro = Math.round(seconds * 1e6);
  if (micro < 1e6) return micro ? `${micro / 1000} ms` : "0 s";
  const parts = { h: Math.floor(micro / 3600e6), min: Math.floor(micro / 60e6) % 60, s: (micro % 60e6) / 1e6 };
  return Object.entries(parts).flatMap(([unit, count]) => (count ? [count, unit] : [])).join(" ");
}

function ticks(count) {
  const least = run.seconds / count;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = (least >= 1 && TICKS.find((each) => each >= least)) || [1, 2, 5, 10].find((n) => n * power >= least) * power;
  const found = [];
  for (let n = 0; n * step < run.seconds - step / 2; n++) {
    found.push(h("div.tick", { style: { left: share(n * step, run.seconds) } }, moment(n * step)));
  }
  return found;
}

function timeline() {
  if (!run.spans.length) return section("timeline", "Timeline", null, h("p.muted", "No call was made."));
  const rowsOf = (member) => most(member.spans, (span) => span.row) + 1;
  const members = run.members.filter((member) => member.spans.length);
  const rowHeight = Math.max(3, Math.min(MAX_ROW, Math.floor(520 / sum(members, rowsOf))));
  const marks = new Map();
  const names = h("div.names");
  const axis = h("div.axis", { "aria-hidden": true });
  const plot = h("div.plot", axis);
  for (const member of members) {
    const style = { height: `${Math.max(rowsOf(member) * rowHeight, MAX_ROW)}px` };
    const lane = h("div.lane", { style, role: "group", "aria-label": member.id });
    for (const span of member.spans) marks.set(lane.appendChild(bar(span, rowHeight)), span);
    names.append(h("div.lane", { style, title: member.id }, h("span", { dir: "auto" }, member.id)));
    plot.append(lane);
  }
  for (const pause of run.pauses) plot.append(h("div.pause", { style: { left: share(pause.at, run.seconds) } }));

  const scroller = h("div.scroller", plot);
  plot.style.width = `${100 * zoom}%`;
  const drawAxis = () => axis.replaceChildren(...ticks(Math.max(2, (zoom * scroller.clientWidth) / 100)));
  const zoomBy = (factor) => () => {
    const middle = (scroller.scrollLeft + scroller.clientWidth / 2) / scroller.scrollWidth;
    zoom = Math.max(1, Math.min(MAX_ZOOM, zoom * factor));
    plot.style.width = `${100 * zoom}%`;
    scroller.scrollLeft = middle * scroller.scrollWidth - scroller.clientWidth / 2;
    drawAxis();
  };
  const resizing = new ResizeObserver(() => (scroller.isConnected ? drawAxis() : resizing.disconnect()));
  resizing.observe(scroller);

  const lanes = members.map((member) => member.spans);
  const keys = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"];
  explorable(plot, marks, {
    describe: (span) => [spanName(span), spanSummary(span), joined(duration(span.seconds), spent(span))],
    beside: (span, key) => neighbour(lanes, span, key, keys, (each) => each.start),
    open: openSpan,
  });
  const legend = run.activities.filter((activity) => activity.name !== "other");
  const pauseNote = ({ at, reason, seconds }) =>
    h("li", h("i.swatch.paused"), `Stopped at ${duration(at)} (${STOPS[reason] ?? reason}), resumed ${duration(seconds)} later`);
  const idle = run.members.filter((member) => !member.spans.length).map((member) => member.id);
  return section(
    "timeline",
    "Timeline",
    h(
      "div.tools",
      h("button", { click: zoomBy(1 / 4), "aria-label": "Zoom out" }, "\u2212"),
      h("button", { click: zoomBy(4), "aria-label": "Zoom in" }, "+"),
    ),
    h("div.timeline", names, scroller),
    h(
      "ul.legend",
      legend.map(({ name }) => h("li", swatch(name), ACTIVITIES[name])),
      run.spans.some((span) => !span.wasted && wentBadly(span)) && h("li", swatch("refused"), "Said no, or failed"),
      run.pauses.map(pauseNote),
      idle.length > 0 && h("li", `Never called: ${brief(idle.join(", "))}`),
    ),
  );
}

