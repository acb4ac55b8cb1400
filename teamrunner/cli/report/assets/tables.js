// The board, and the cost of each member and task.

const PAGE_ROWS = 25;
const COSTLIEST = 8;
// What needs a reader's attention comes first.
const URGENCY = ["bad", "warn", "busy", "idle", "good"];

// A column has a `name`, a `cell`, perhaps a `look`, and a `rank` if it can be sorted by.
const cellOf = (tag, column, ...content) => h(column.look ? `${tag}.${column.look}` : tag, content);
const rowOf = (columns, item) => h("tr", columns.map((column) => cellOf("td", column, column.cell(item))));

function table(columns, items) {
  const head = h("tr", columns.map((column) => cellOf("th", column, { scope: "col" }, column.name)));
  return h("table", h("thead", head), h("tbody", items.map((item) => rowOf(columns, item))));
}

function amountColumn(items) {
  const top = most(items, amountOf);
  const cell = (item) => (item.spend.calls || amountOf(item) ? [amount(item), meter(amountOf(item), top)] : [NONE, meter(0, 0)]);
  return { name: MEASURE, look: "number", rank: amountOf, cell };
}

const timeColumn = {
  name: "Time",
  look: "number.wide",
  rank: (owner) => owner.seconds,
  cell: (owner) => (owner.spans.length ? duration(owner.seconds) : NONE),
};

function board() {
  if (!run.tasks.length) return section("board", "Board", null, h("p.muted", "There are no tasks."));
  const columns = [
    { name: "Task", look: "name", cell: taskLink },
    { name: "Status", rank: (task) => -URGENCY.indexOf(toneOf(task.status)), cell: (task) => badge(task.status) },
    { name: "Assurance", look: "name.wide", cell: (task) => task.assurance ?? NONE },
    { name: "Description", look: "text.wide", cell: (task) => h("bdi", brief(task.description)) },
    { name: "Worker", look: "name.wide", cell: (task) => task.member ?? NONE },
    { name: "Attempts", look: "number.wide", rank: (task) => task.attempts, cell: (task) => task.attempts || NONE },
    timeColumn,
    amountColumn(run.tasks),
  ];
  const view = { status: null, words: "", by: run.tasks.length > PAGE_ROWS ? columns[1] : null, limit: PAGE_ROWS };
  const body = h("tbody");
  const tally = h("span.muted", { role: "status" });
  const more = h("button", { click: () => change({ limit: view.limit * 4 }) }, "Show more");

  const heads = columns.map((column) => {
    const sort = () => change({ by: view.by === column ? null : column });
    return cellOf("th", column, { scope: "col" }, column.rank ? h("button", { click: sort }, column.name) : column.name);
  });
  const counts = new Map([[null, run.tasks.length]]);
  for (const { status } of run.tasks) counts.set(status, (counts.get(status) ?? 0) + 1);
  const filters = [...counts].map(([status, count]) => [
    status,
    h("button", { click: () => change({ status }) }, status ?? "all", " ", h("b", number(count))),
  ]);
  const search = h("input", {
    type: "search",
    placeholder: "Find a task",
    "aria-label": "Find a task",
    input: () => change({ words: search.value.trim().toLowerCase() }),
  });

  function change(changes) {
    Object.assign(view, { limit: PAGE_ROWS }, changes);
    const text = (task) => (task.text ??= `${task.id} ${task.member ?? ""} ${task.description}`.toLowerCase());
    const found = run.tasks.filter((task) => (view.status ?? task.status) === task.status && (!view.words || text(task).includes(view.words)));
    if (view.by) found.sort((a, b) => view.by.rank(b) - view.by.rank(a));
    const shown = found.slice(0, view.limit);
    body.replaceChildren(...shown.map((task) => rowOf(columns, task)));
    tally.textContent = shown.length < run.tasks.length ? `${number(shown.length)} of ${counted(found.length, "task")}` : "";
    more.hidden = shown.length === found.length;
    columns.forEach((column, n) => heads[n].setAttribute("aria-sort", column === view.by ? "descending" : "none"));
    for (const [status, button] of filters) button.setAttribute("aria-pressed", status === view.status);
  }

  change({});
  const tools = h("div.tools", counts.size > 2 && filters.map(([, button]) => button), search);
  return section("board", "Board", tools, h("table", h("thead", h("tr", heads)), body), h("div.tools.foot", more, tally));
}

function costs() {
  const counter = (name, key) => run.measure !== key && { name, look: "number.wide", cell: ({ spend }) => number(spend[key]) };
  const columns = (name, cell, items) =>
    [{ name, look: "text", cell }, counter("Calls", "calls"), counter("Tokens", "tokens"), timeColumn, amountColumn(items)].filter(Boolean);
  const ranked = (items) => [...items].sort((a, b) => amountOf(b) - amountOf(a));
  const tasks = ranked(run.tasks.filter((task) => task.spans.length)).slice(0, COSTLIEST);
  const member = ({ id, role }) => [h("bdi", id), !id.includes(role) && h("span.muted", ` ${role}`)];
  const note = tasks.length === COSTLIEST && run.tasks.length > COSTLIEST && h("span.muted", `The top ${COSTLIEST}; the board has all`);
  return h(
    "div.pair",
    section("by-member", `${MEASURE} by member`, null, table(columns("Member", member, run.members), ranked(run.members))),
    tasks.length > 0 && section("by-task", `${MEASURE} by task`, note, table(columns("Task", taskLink, tasks), tasks)),
  );
}

