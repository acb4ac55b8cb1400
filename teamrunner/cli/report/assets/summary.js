// The first screen: how the run went and why, and where its time and money went.

const CAUSES_SHOWN = 3;
const LONG_GOAL = 240;

function masthead() {
  // A team that flags describe has no name of its own.
  const team = run.team !== "teamrunner" && [h("bdi", run.team), DOT];
  return h(
    "header.masthead",
    h("p.muted", isLive ? h("a", { href: "./" }, "All runs") : h("b", "teamrunner"), DOT, team, h("span.id", run.id), DOT, dateOf(run.began)),
    h("h1", { dir: "auto" }, brief(run.goal, LONG_GOAL)),
    run.goal.length > LONG_GOAL && disclosure("The whole goal", () => block(run.goal)),
  );
}

// Each line says what it is for, and has a command unless that is all there is to say.
function commands(lines) {
  const line = ([words, command]) =>
    h("li", h("span", capital(words).split("`").map((part, n) => (n % 2 ? h("span.id", part) : part))), command ? [h("code", command), copyButton(command, `the command ${words}`)] : ".");
  return lines.length > 0 && h("ul.commands", lines.map(line));
}

function outcome() {
  const evidence = (text, telling) =>
    text.length < 600 && text.split("\n").length <= 10
      ? block(text, "code")
      : [block(telling || `\u2026${text.slice(-600)}`, "code"), disclosure("All of it", () => block(text, "code"))];
  const cause = ({ task, title, text, telling }) =>
    h(
      "div.cause",
      h("p", task !== null && [taskLink(run.tasks[task]), " "], title),
      text && evidence(text, telling),
    );
  const rest = run.causes.slice(CAUSES_SHOWN);
  const warnings = () => h("ul", run.warnings.map((warning) => h("li", warning)));
  return h(
    `section.outcome.${toneOf(run.label)}`,
    { id: "outcome", "aria-label": "Outcome", tabindex: -1 },
    h("div.verdict", badge(run.label), h("p", run.headline), isLive && runButtons()),
    run.causes.slice(0, CAUSES_SHOWN).map(cause),
    rest.length > 0 && disclosure(`${number(rest.length)} more`, () => rest.map(cause)),
    run.warnings.length > 0 &&
      disclosure(counted(run.warnings.length, "warning"), warnings, run.warnings.length <= 2),
    !(isLive && run.label === "Waiting") && commands(run.next),
  );
}

function question(asked) {
  return h(
    "section.outcome.warn.question",
    { "aria-label": "Question" },
    h("div.verdict", badge("Question", "warn"), h("p", { dir: "auto" }, asked.title)),
    asked.text && h(asked.kind === "text" ? "pre.plain" : "pre.code.whole", asked.text),
    isLive ? answerForm(asked) : commands(asked.commands),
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
    figure("Cost", dollars(spend), spend.unpriced ? `no price for calls of ${brief(run.unpriced.join(", "), 60)}` : budget || counted(spend.calls ?? 0, "call")),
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

function output() {
  const title = run.label === "Done" ? "Output" : "Output so far";
  return run.output && section("output", title, copyButton(run.output, "the output"), documentOf(run.output, run.document));
}

function inbox() {
  const said = ([title, text]) => h("div.cause", h("p", title), text && block(text));
  return run.inbox.length > 0 && section("inbox", "Questions and guidance", null, run.inbox.map(said));
}

function settings() {
  const cut = run.cutTo && `${number(run.cutTo)} characters, to keep this page quick`;
  const link = run.spans.some((span) => !span.task) && h("a", { href: "#plans" }, "Plans and final checks");
  return section("run", "The run", link, pairs([...run.settings, ["Long texts are cut to", cut]]));
}
