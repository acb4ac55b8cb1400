// Who waits for whom. Each task is to the right of all that it needs.

const MAX_BOXES = 60;
const MAX_EDGES = 300;
const BOX = { look: "box", width: 172, height: 46, across: 52, down: 12, rows: 8 };
const SLIM = { look: "box.slim", width: 172, height: 23, across: 72, down: 4 };
const CELL = { look: "cell", width: 10, height: 10, across: 22, down: 2, rows: 25 };
const WIDEST_BOX = 290;
const WIDEST_GAP = 120;
const MARGIN = 4;

const isStuck = (route) =>
  route.at(-1).task.status === "blocked" && ["rejected", "blocked"].includes(route[0].task.status);
const sourcesOf = (task) => [...task.needs, ...(task.replaces ?? [])];

// An edge that skips a column gets a waypoint in it, so that it passes behind no box.
function arrange(withWaypoints) {
  const nodes = new Map(run.tasks.map((task) => [task, { task, depth: task.depth, from: [], through: [] }]));
  const columns = [];
  for (const node of nodes.values()) (columns[node.depth] ??= []).push(node);
  for (const node of nodes.values()) {
    node.routes = sourcesOf(node.task).map((task) => {
      const source = nodes.get(task);
      const skipped = withWaypoints ? node.depth - source.depth - 1 : 0;
      while (source.through.length < skipped) {
        const waypoint = { from: [source.through.at(-1) ?? source] };
        columns[source.depth + source.through.push(waypoint)].push(waypoint);
      }
      const route = [source, ...source.through.slice(0, skipped), node];
      node.from.push(route.at(-2));
      return route;
    });
  }
  return { nodes, columns };
}

// Each node goes as near as it can to the middle of those that lead to it. Tall columns wrap.
function place(columns, size, wraps) {
  const tall = (node) => (node.task ? size.height : 0) + size.down;
  let x = MARGIN;
  for (const column of columns) {
    for (const node of column) node.wish = sum(node.from, (other) => other.y) / (node.from.length || 1);
    column.sort((a, b) => a.wish - b.wish);
    const count = wraps ? Math.ceil(column.length / size.rows) : 1;
    const length = Math.ceil(column.length / count);
    for (let start = 0; start < column.length; start += length) {
      const part = column.slice(start, start + length);
      let y = wraps ? 0 : -sum(part, tall) / 2;
      for (const node of part) {
        Object.assign(node, { x, y: y + tall(node) / 2 });
        y += tall(node);
      }
      x += size.width + size.down;
    }
    x += size.across - size.down;
  }
  const all = columns.flat();
  const lift = MARGIN + size.height / 2 - all.reduce((top, node) => Math.min(top, node.y), Infinity);
  for (const node of all) node.y += lift;
  return { width: x - size.across + MARGIN, height: most(all, (node) => node.y) + size.height / 2 + MARGIN };
}

function edge(route, size, look = "") {
  let d = "";
  for (let n = 1; n < route.length; n++) {
    const [from, to] = [route[n - 1], route[n]];
    const [x, middle] = [from.x + size.width, (from.x + size.width + to.x) / 2];
    d += `${n > 1 ? "L" : "M"}${x},${from.y}C${middle},${from.y} ${middle},${to.y} ${to.x},${to.y}`;
  }
  const replacement = route[0].task.replacedBy.includes(route.at(-1).task);
  return svg(`path.edge${replacement ? ".replacement" : isStuck(route) ? ".stuck" : ""}${look}`, { d });
}

function graphNode({ task, x, y }, size) {
  const style = { left: `${x}px`, top: `${y - size.height / 2}px`, width: `${size.width}px`, height: `${size.height}px` };
  const tone = toneOf(task.status);
  return h(
    `div.node.${size.look}.${tone}`,
    { role: "button", "aria-label": `${task.id}: ${task.status}`, style },
    size.look !== "cell" && [h("b", h("i", MARKS[tone]), task.replacedBy.length ? [h("s", task.id), " replaced"] : task.id), h("span", { dir: "auto" }, brief(task.description, 60))],
  );
}

function sizeOf(columns, wraps) {
  const page = Math.min(innerWidth, 1200) - 110;
  if (run.tasks.length > MAX_BOXES) {
    const taken = sum(columns, (column) => Math.ceil(column.length / CELL.rows)) * (CELL.width + CELL.down);
    return { ...CELL, across: Math.max(CELL.across, Math.min(WIDEST_GAP, Math.floor((page - taken) / columns.length))) };
  }
  const tallest = most(columns, (column) => column.filter((node) => node.task).length);
  const size = tallest > (wraps ? 24 : BOX.rows) ? SLIM : BOX;
  const count = wraps ? Math.min(4, tallest) : columns.length;
  const room = (page - (count - 1) * (wraps ? size.down : size.across)) / count;
  const width = Math.floor(Math.max(size.width, Math.min(WIDEST_BOX, room)));
  return { ...size, width, rows: Math.ceil(tallest / count) };
}

function graph() {
  const edgeCount = sum(run.tasks, (task) => sourcesOf(task).length);
  if (!edgeCount) return null;
  const routed = run.tasks.length <= MAX_BOXES;
  const { nodes, columns } = arrange(routed);
  const size = sizeOf(columns, !routed);
  const { width, height } = place(columns, size, !routed);
  const routes = [...nodes.values()].flatMap((node) => node.routes);
  const whole = routed || edgeCount <= MAX_EDGES;
  const drawn = whole ? routes : routes.filter(isStuck).slice(0, MAX_EDGES);
  const lit = svg("g");
  const edges = svg("svg", { width, height, "aria-hidden": true }, drawn.map((route) => edge(route, size)), lit);
  const plot = h(size.look === "cell" ? "div.graph.dense" : "div.graph", { style: { width: `${width}px`, height: `${height}px` } }, edges);
  const marks = new Map();
  const lines = new Map();
  for (const node of columns.flat().filter((each) => each.task)) {
    marks.set(plot.appendChild(graphNode(node, size)), node);
    lines.get(node.x)?.push(node) ?? lines.set(node.x, [node]);
  }
  const keys = ["ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"];
  const touching = (node) => routes.filter((route) => route[0] === node || route.at(-1) === node);
  explorable(plot, marks, {
    describe: ({ task }) => [`${task.id}: ${task.status}`, brief(task.description)],
    beside: (node, key) => neighbour([...lines.values()], node, key, keys, (each) => each.y),
    open: ({ task }) => (location.hash = addressOf(task)),
    point: (node) => lit.replaceChildren(...(node ? touching(node) : []).map((route) => edge(route, size, ".lit"))),
  });
  const note = whole ? "Each task waits for those that lead to it from the left" : `${number(edgeCount)} in all; point at a task to see its own`;
  const statuses = [...new Set(run.tasks.map((task) => task.status))];
  const legend = size.look === "cell" && h("ul.legend", statuses.map((status) => h("li", h(`i.swatch.cell.${toneOf(status)}`), status)));
  return section("graph", "Dependencies", h("span.muted", note), h("div.scroller", plot), legend);
}

