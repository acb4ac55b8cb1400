// The board, and the cost of each member and task.

const PAGE_ROWS = 25;
const COSTLIEST = 8;
// What needs a reader's attention comes first.
const URGENCY = ["bad", "warn", "busy", "idle", "good"];

// A column has a `name`, a `cell`, perhaps a `look`, and a `rank` if it can be sorted by.
const cellOf = (tag, column, ...content) =>
  // A text is cut at its end, which for a right-to-left one is at the left.
  h(column.look ? `${tag}.${column.look}` : tag, tag === "td" && /text|name/.test(column.look) ? h("div", { dir: "auto" }, content) : content);
const rowOf = (columns, item) => h("tr", columns.map((column) => cellOf("td", column, column.cell(item))));

function table(columns, items) {
  const head = h("tr", columns.map((column) => cellOf("th", column, { scope: "col" }, column.name)));
  return sideways(h("table", h("thead", head), h("tbody", items.map((item) => rowOf(columns, item)))));
}

const sideways = (wide) => h("div.scroller", wide);

function amountColumn(items) {
  const top = most(items, amountOf);
  const cell = (item) => (item.spend.calls || amountOf(item) ? [amount(item), meter(amountOf(item), top)] : [NONE, meter(0, 0)]);
  return { name: measureName(), look: "number", rank: amountOf, cell };
}

const timeColumn = {
  name: "Time",
  look: "number",
  rank: (owner) => owner.seconds,
  cell: (owner) => (owner.spans.length ? duration(owner.seconds) : NONE),
};

const BY_WORDS = new Intl.Collator(undefined, { numeric: true }).compare;

function textsIn(value) {
  return typeof value === "string" ? [value] : value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : [];
}

// All that was said or done for a task.
function textOf(task) {
  const { id, status, member, description, acceptance, assurance, check, commit } = task;
  const said = task.spans.map(({ details: { document, ...details } }) => details);
  return (task.text ??= textsIn([id, status, member, description, acceptance, assurance, check, commit, said]).join("\n").toLowerCase());
}

function boardColumns() {
  const about = (task) => (task.blockedBy.length ? [h("span.muted", "Blocked by ", taskLinks(task.blockedBy), DOT), h("bdi", brief(task.description))] : brief(task.description));
  const named = (name, look, value, cell = (task) => value(task) ?? NONE) => ({ name, look, rank: (task) => value(task) ?? "", cell });
  return [
    named("Task", "name", (task) => task.id, taskLink),
    { name: "Status", rank: (task) => -URGENCY.indexOf(toneOf(task.status)), cell: (task) => badge(task.status) },
    named("Description", "text", (task) => task.description, about),
    named("Assurance", "name", (task) => task.assurance),
    named("Worker", "name", (task) => task.member),
    { name: "Attempts", look: "number", rank: (task) => task.attempts, cell: (task) => task.attempts || NONE },
    timeColumn,
    amountColumn(run.tasks),
  ];
}

// The board is made once, so that a search survives the run's progress.
const boardView = { status: null, by: undefined, reversed: false, limit: PAGE_ROWS };
const search = h("input", { type: "search", placeholder: "Search all text", "aria-label": "Search the tasks", input: () => board({}) });
const [filters, boardHead, boardRows] = [h("div.tools"), h("tr"), h("tbody")];
const tally = h("span.muted", { role: "status" });
const showMore = h("button", { click: () => board({ limit: boardView.limit * 4 }) }, "Show more");
const boardCard = section("board", "Board", h("div.tools", filters, search), sideways(h("table", h("thead", boardHead), boardRows)), h("div.tools.foot", showMore, tally));

function board(changes) {
  const view = Object.assign(boardView, changes && { limit: PAGE_ROWS }, changes);
  const columns = boardColumns();
  const by = view.by ?? (run.tasks.length > PAGE_ROWS ? 1 : -1);
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = run.tasks.filter((task) => (view.status ?? task.status) === task.status && words.every((word) => textOf(task).includes(word)));
  // Words are sorted from the first, and numbers from the largest.
  const isWords = (column) => /text|name/.test(column.look);
  const order = (a, b) => (isWords(columns[by]) ? BY_WORDS(a, b) : b - a) * (view.reversed ? -1 : 1);
  if (by >= 0) found.sort((a, b) => order(columns[by].rank(a), columns[by].rank(b)));
  const shown = found.slice(0, view.limit);

  const counts = new Map([[null, run.tasks.length]]);
  for (const { status } of run.tasks) counts.set(status, (counts.get(status) ?? 0) + 1);
  if (view.status) counts.set(view.status, counts.get(view.status) ?? 0);
  const filter = ([status, count]) => [status, [count, status === view.status], () =>
    h("span", h("button", { click: () => board({ status }), "aria-pressed": String(status === view.status) }, status ?? "all", " ", h("b", number(count))))];
  const head = (column, n) => {
    const sort = n !== by ? "none" : isWords(column) === view.reversed ? "descending" : "ascending";
    const click = () => board({ by: n, reversed: n === by && !view.reversed });
    return [n, [column.name, sort], () => cellOf("th", column, { scope: "col", "aria-sort": sort }, h("button", { click }, column.name))];
  };
  reconcile(filters, counts.size > 2 ? [...counts].map(filter) : []);
  reconcile(boardHead, columns.map(head));
  reconcile(boardRows, shown.map((task) => [task.id, [task.status, task.seconds, task.spend, run.spend], () => rowOf(columns, task)]));
  const some = shown.length < run.tasks.length ? `${number(shown.length)} of ${counted(found.length, "task")}` : "";
  tally.textContent = run.tasks.length ? some : "There are no tasks.";
  showMore.hidden = shown.length === found.length;
  boardCard.classList.toggle("empty", !run.tasks.length);
  return boardCard;
}

function costs() {
  const counter = (name, key) => run.measure !== key && { name, look: "number", cell: ({ spend }) => number(spend[key]) };
  const columns = (name, cell, items) =>
    [{ name, look: "name", cell }, counter("Calls", "calls"), counter("Tokens", "tokens"), timeColumn, amountColumn(items)].filter(Boolean);
  const ranked = (items) => [...items].sort((a, b) => amountOf(b) - amountOf(a));
  const tasks = ranked(run.tasks.filter((task) => task.spans.length)).slice(0, COSTLIEST);
  const member = ({ id, role }) => [h("bdi", id), !id.includes(role) && h("span.muted", ` ${role}`)];
  const note = tasks.length === COSTLIEST && run.tasks.length > COSTLIEST && h("span.muted", `The top ${COSTLIEST}; the board has all`);
  return h(
    "div.pair",
    section("by-member", `${measureName()} by member`, null, table(columns("Member", member, run.members), ranked(run.members))),
    tasks.length > 0 && section("by-task", `${measureName()} by task`, note, table(columns("Task", taskLink, tasks), tasks)),
  );
}

