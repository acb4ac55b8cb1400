// The first screen: how the run went and why, and where its time and money went.

const CAUSES_SHOWN = 3;
const LONG_GOAL = 240;

function masthead() {
  const began = new Date(run.began * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  // A team that flags describe has no name of its own.
  const team = run.team !== "teamrunner" && [h("bdi", run.team), DOT];
  return h(
    "header.masthead",
    h("p.muted", h("b", "teamrunner"), DOT, team, h("span.id", run.id), DOT, began),
    h("h1", { dir: "auto" }, brief(run.goal, LONG_GOAL)),
    run.goal.length > LONG_GOAL && disclosure("The whole goal", () => block(run.goal)),
  );
}

function outcome() {
  const cause = ({ task, title, text }) =>
    h(
      "div.cause",
      h("p", task !== null && [taskLink(run.tasks[task]), " "], title),
      text && block(text, "code"),
    );
  const rest = run.causes.slice(CAUSES_SHOWN);
  const warnings = () => h("ul", run.warnings.map((warning) => h("li", warning)));
  return h(
    `section.outcome.${toneOf(run.label)}`,
    { id: "outcome", "aria-label": "Outcome" },
    h("div.verdict", badge(run.label), h("p", run.headline)),
    run.causes.slice(0, CAUSES_SHOWN).map(cause),
    rest.length > 0 && disclosure(`${number(rest.length)} more`, () => rest.map(cause)),
    run.warnings.length > 0 &&
      disclosure(counted(run.warnings.length, "warning"), warnings, run.warnings.length <= 2),
  );
}

function figures() {
  const tasks = run.tasks.filter((task) => task.status !== "replaced");
  const done = tasks.filter((task) => task.status === "done").length;
  const { spend } = run;
  const figure = (name, value, note) => h("div.card", h("dt", name), h("dd", h("b", value), h("span", note)));
  const paused = run.pauses.length > 0 && `resumed ${run.pauses.length === 1 ? "once" : `${run.pauses.length} times`}`;
  const budget = run.budgetUsd && `of a budget of ${dollars({ usd: run.budgetUsd })}`;
  const cached = spend.cached && `${percent(spend.cached, spend.tokens - (spend.output ?? 0))} of input cached`;
  return h(
    "dl.figures",
    figure("Tasks done", `${number(done)} of ${number(tasks.length)}`, counted(sum(run.tasks, (task) => task.attempts), "attempt")),
    figure("Running time", duration(run.seconds), paused || `${duration(sum(run.spans, (span) => span.seconds))} in calls`),
    figure("Cost", dollars(spend), spend.unpriced ? "some calls have no price" : budget || counted(spend.calls ?? 0, "call")),
    figure("Tokens", COMPACT.format(spend.tokens ?? 0), joined(`${COMPACT.format(spend.output ?? 0)} out`, cached)),
  );
}

function breakdown(id, title, value, show) {
  const whole = sum(run.activities, value);
  const parts = run.activities.filter((activity) => value(activity) > whole / 1000);
  const row = (part) =>
    h("li", swatch(part.name), h("span", ACTIVITIES[part.name]), h("b", show(part)), h("span.muted", percent(value(part), whole)));
  const stack = h("div.stack", parts.map((part) => h(`i.${part.name}`, { style: { flexGrow: value(part) / whole } })));
  const list = h("ul.shares", [...parts].sort((a, b) => value(b) - value(a)).map(row));
  return section(id, title, null, whole ? [stack, list] : h("p.muted", run.label === "Running" ? "Nothing yet." : "Nothing was recorded."));
}

function breakdowns() {
  const spentOn = { usd: "money", tokens: "tokens", calls: "calls" }[run.measure];
  return h(
    "div.pair",
    breakdown("time", "Where the time went", (part) => part.seconds, (part) => duration(part.seconds)),
    breakdown("money", `Where the ${spentOn} went`, amountOf, amount),
  );
}

function pairs(entries) {
  const given = entries.filter(([, value]) => value?.length);
  return given.length > 0 && h("dl.pairs", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

function closing() {
  const own = run.spans.filter((span) => !span.task);
  const cut = run.cutTo && `${number(run.cutTo)} characters, to keep this file small`;
  const said = ([title, text]) => h("div.cause", h("p", title), text && block(text));
  return [
    run.inbox.length > 0 && section("inbox", "Questions and guidance", null, run.inbox.map(said)),
    run.output && section("output", run.label === "Done" ? "Output" : "Output so far", null, block(run.output)),
    section(
      "run",
      "The run",
      own.length > 0 && h("a", { href: "#run" }, "Plans and final checks"),
      pairs([...run.settings, ["Long texts are cut to", cut]]),
    ),
  ];
}

