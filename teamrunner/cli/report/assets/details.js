// The panel with everything about one task, or about the run's own calls. The address names it.

const FEW_TOOLS = 8;

const panel = h("dialog", { "aria-labelledby": "panel-title" });
let wanted = null;

function openSpan(span) {
  wanted = span;
  location.hash = span.task ? addressOf(span.task) : "#run";
}

function diffOf(text) {
  let inHunk = false;
  const lines = text.split("\n").map((line) => {
    if (line.startsWith("diff --git ")) inHunk = false;
    inHunk ||= line.startsWith("@@");
    const look = inHunk ? { "+": "added", "-": "removed", "@": "hunk" }[line[0]] : line.startsWith("diff ") ? "file" : "hunk";
    return h(look ? `span.${look}` : "span", `${line}\n`);
  });
  return block(h("code", lines), "code.diff");
}

function toolCall(tool) {
  const tone = tool.output === undefined ? "warn" : tool.failed ? "bad" : "good";
  const word = { warn: "no result", bad: "failed", good: "ok" }[tone];
  const summary = [
    h(`i.mark.${tone}`, { role: "img", "aria-label": word }, MARKS[tone]),
    h("b", brief(tool.name, 60)),
    h("code", brief(tool.arguments)),
    h("span.muted", tone === "warn" ? word : duration(tool.seconds)),
  ];
  return disclosure(summary, () => [block(tool.arguments, "code"), tool.output && block(tool.output, "code")]);
}

function checkResult({ name, passed, output }) {
  const tone = passed ? "good" : "bad";
  const mark = h(`i.mark.${tone}`, { role: "img", "aria-label": passed ? "passed" : "failed" }, MARKS[tone]);
  return disclosure([mark, h("b", name)], () => block(output, "code"), !passed);
}

function step(span) {
  const { tools = [], checks = [], diff, text } = span;
  const failures = tools.filter((tool) => tool.failed).length;
  const toolsTitle = counted(tools.length, "tool call") + (failures ? `, ${number(failures)} failed` : "");
  const title = span.kind === "work" && span.redo ? "Redo" : ACTIVITIES[span.kind];
  const verdict = wentBadly(span) ? ".against" : "";
  return (span.element = h(
    `li.step.${span.wasted ? "wasted" : span.kind}`,
    h(
      "header",
      h("b", span.candidate ? `Candidate ${span.candidate}` : title),
      span.member.role !== "engine" && h("bdi", span.member.id),
      badge(outcomeOf(span), toneOf(span.outcome)),
      h("span.muted", joined(duration(span.seconds), spent(span))),
    ),
    tools.length > 0 && disclosure(toolsTitle, () => h("div.calls", tools.map(toolCall)), tools.length <= FEW_TOOLS),
    checks.length > 0 && h("div.calls", checks.map(checkResult)),
    text && block(text, (span.kind === "land" ? "code" : "prose") + verdict),
    span.reply && disclosure("The reply", () => block(span.reply, "code")),
    diff === "" && h("p.muted", "No file was changed."),
    diff && disclosure("Diff", () => diffOf(diff), span.attempt === span.task.attempts),
  ));
}

function taskDetails(task) {
  const links = (tasks = []) => tasks.flatMap((other, n) => [n > 0 && ", ", taskLink(other)]);
  const attempts = [...new Set(task.spans.map((span) => span.attempt))];
  return {
    title: [h("span.id", task.id), badge(task.status)],
    content: [
      block(task.description, "lede"),
      pairs([
        ["Accepted if", task.acceptance],
        ["Assurance", task.assurance],
        ["Check", task.check],
        ["Before the work, it", task.baseline],
        ["Needs", links(task.needs)],
        ["Needed by", links(task.dependents)],
        ["Replaces", links(task.replaces)],
        ["Replaced by", links(task.replacedBy)],
        ["Branch", task.branch],
        ["Commit", task.commit?.slice(0, 12)],
        ["Took", task.spans.length > 0 && joined(duration(task.seconds), spent(task))],
      ]),
      task.earlier && [h("h3", "Result from before this run"), block(task.earlier)],
      attempts.map((attempt) => [
        h("h3", `Attempt ${attempt} of ${run.maxRounds}`),
        h("ol.steps", task.spans.filter((span) => span.attempt === attempt).map(step)),
      ]),
      task.comparison && h("p.muted", `Candidates: ${task.comparison}`),
      !attempts.length && !task.earlier && h("p.muted", "No attempt was made."),
    ],
  };
}

function followAddress() {
  const task = location.hash.startsWith("#task=") && run.tasks.find((each) => addressOf(each) === location.hash);
  const runDetails = () => ({
    title: "Plans and final checks",
    content: h("ol.steps", run.spans.filter((span) => !span.task).map(step)),
  });
  const details = task ? taskDetails(task) : location.hash === "#run" && runDetails();
  if (!details) return panel.close();
  const close = h("button", { click: () => panel.close(), "aria-label": "Close" }, MARKS.bad);
  const body = h("div.body", { tabindex: -1 }, details.content);
  panel.replaceChildren(h("header", h("h2", { id: "panel-title" }, details.title), close), body);
  if (!panel.open) panel.showModal();
  body.focus();
  wanted?.element.scrollIntoView({ block: "nearest" });
  wanted = null;
}

addEventListener("hashchange", followAddress);
panel.addEventListener("click", (event) => event.target === panel && panel.close());
panel.addEventListener("close", () => {
  // This comes a moment after the closing, by when another task may be open.
  if (!panel.open) history.replaceState(null, "", location.href.split("#")[0]);
});

