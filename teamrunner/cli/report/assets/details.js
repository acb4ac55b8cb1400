// The panel with everything about one task, or about the run's own calls. The address names it.

const FEW_TOOLS = 8;

const panel = h("dialog", { "aria-labelledby": "panel-title" });
let wanted = null;

function openSpan(span) {
  wanted = span;
  location.hash = span.task ? addressOf(span.task) : "#plans";
}

function diffOf(text) {
  let numbers = null;
  const lines = text.slice(Math.max(text.search(/^diff --git /m), 0)).split("\n").flatMap((line) => {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(line);
    if (line.startsWith("diff --git ")) {
      numbers = null;
      return h("span.file", `${/^diff --git a\/(.*) b\/\1$/.exec(line)?.[1] ?? line.slice(11)}\n`);
    }
    if (hunk) numbers = [Number(hunk[1]), Number(hunk[2])];
    if (!numbers && /^(index|---|\+\+\+) /.test(line)) return [];
    if (!numbers || !/^[-+ ]/.test(line)) return h("span.hunk", `${line}\n`);
    const [old, fresh] = [line[0] === "+" ? "" : numbers[0]++, line[0] === "-" ? "" : numbers[1]++];
    return h({ "+": "span.added", "-": "span.removed", " ": "span" }[line[0]], { "data-line": fresh || old }, `${line}\n`);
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

function checkResult({ name, passed, skipped, output }) {
  const [tone, word] = skipped ? ["idle", "skipped"] : passed ? ["good", "passed"] : ["bad", "failed"];
  const mark = h(`i.mark.${tone}`, { role: "img", "aria-label": word }, MARKS[tone]);
  return disclosure([mark, h("b", name)], () => block(output, "code"), !passed);
}

function step(span) {
  const { tools = [], checks = [], diff, wholeDiff, text, document, reply } = span.details;
  const failures = tools.filter((tool) => tool.failed).length;
  const toolsTitle = counted(tools.length, "tool call") + (failures ? `, ${number(failures)} failed` : "");
  const title = span.kind === "work" && span.redo ? "Redo" : span.kind === "record" ? "Change" : ACTIVITIES[span.kind];
  const isResult = text && ["work", "output"].includes(span.kind) && span.outcome === "ok";
  const look = (span.kind === "land" ? "code" : "prose") + (wentBadly(span) ? ".against" : "");
  return h(
    `div.step.${span.wasted ? "wasted" : span.kind}`,
    h(
      "header",
      h("b", span.candidate ? `Candidate ${span.candidate}` : title),
      span.member.role !== "engine" && h("bdi", span.member.id),
      span.kind !== "record" && badge(outcomeOf(span), toneOf(span.outcome)),
      h("span.muted", joined(duration(span.seconds), spent(span))),
      isResult && copyButton(text, "the result"),
    ),
    tools.length > 0 && disclosure(toolsTitle, () => h("div.calls", tools.map(toolCall)), tools.length <= FEW_TOOLS),
    checks.length > 0 && h("div.calls", checks.map(checkResult)),
    isResult ? documentOf(text, document) : text && block(text, look),
    reply && disclosure("The reply", () => block(reply, "code")),
    diff === "" && h("p.muted", wholeDiff === undefined ? "No file was changed." : "This attempt changed no file."),
    diff && disclosure("Diff", () => diffOf(diff), span.attempt === span.task.attempts),
    wholeDiff && disclosure("All attempts together", () => diffOf(wholeDiff)),
  );
}

function taskFacts(task) {
  return h(
    "div",
    block(task.description, "lede"),
    pairs([
      ["Blocked by", taskLinks(task.blockedBy)],
      ["Accepted if", task.acceptance],
      ["Assurance", task.assurance],
      ["Check", task.check],
      ["Before the work, it", task.baseline],
      ["Needs", taskLinks(task.needs)],
      ["Needed by", taskLinks(task.dependents)],
      ["Replaces", taskLinks(task.replaces)],
      ["Replaced by", taskLinks(task.replacedBy)],
      ["Branch", task.branch],
      ["Commit", task.commit?.slice(0, 12)],
      ["Candidates", task.comparison],
      ["Took", task.spans.length > 0 && joined(duration(task.seconds), spent(task))],
    ]),
    task.earlier && [h("h3", "Result from before this run"), block(task.earlier)],
    !task.spans.length && !task.earlier && h("p.muted", "No attempt was made."),
  );
}

function steps(spans) {
  return spans.flatMap((span, n) => [
    ...(span.task && span.attempt !== spans[n - 1]?.attempt
      ? [[`before ${span.place}`, null, () => h("h3", `Attempt ${span.attempt} of ${run.maxRounds}`)]]
      : []),
    [span.place, [span.outcome, span.wasted, span.end], () => step(span)],
  ]);
}

// A person may type the id as it is, or as a browser writes it.
function taskInAddress() {
  if (!location.hash.startsWith("#task=")) return null;
  const names = [location.hash.slice(6)];
  try {
    names.unshift(decodeURIComponent(names[0]));
  } catch {}
  return names.map((name) => run.tasks.find((task) => task.id === name)).find(Boolean);
}

const panelTitle = h("h2", { id: "panel-title" });
const panelBody = h("div.body", { tabindex: -1 });
const closeButton = h("button", { click: closePanel, "aria-label": "Close" }, MARKS.bad);
panel.append(h("header", panelTitle, closeButton), panelBody);

function followAddress(moved) {
  const task = run && taskInAddress();
  if (!task && !(run && location.hash === "#plans")) return panel.close();
  panelTitle.replaceChildren(...(task ? [h("span.id", task.id), badge(task.status)] : ["Plans and final checks"]));
  const own = task ? [[`of ${task.id}`, [task.status, task.seconds], () => taskFacts(task)]] : [];
  reconcile(panelBody, [...own, ...steps(run.spans.filter((span) => span.task === (task || undefined)))]);
  if (panel.open && !moved) return;
  if (!panel.open) panel.showModal();
  panelBody.focus();
  panelBody.scrollTop = 0;
  [...panelBody.children].find((child) => child.partName === wanted?.place)?.scrollIntoView({ block: "nearest" });
  wanted = null;
}

// An open panel is one step of the history, however many tasks are seen in it.
let isAStep = false;
addEventListener("hashchange", () => {
  isAStep ||= !panel.open;
  followAddress(true);
  isAStep &&= panel.open;
});
panel.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  location.replace(link.href);
});
// A drag that selects text and ends outside is a click on the backdrop too.
let pressedOutside = false;
panel.addEventListener("pointerdown", (event) => (pressedOutside = event.target === panel));
panel.addEventListener("pointerup", (event) => (pressedOutside &&= event.target === panel));
panel.addEventListener("click", () => pressedOutside && closePanel());
panel.addEventListener("cancel", (event) => {
  event.preventDefault();
  closePanel();
});

// The address goes first, or the run's next event would open the panel again.
function closePanel() {
  history.replaceState(null, "", location.href.split("#")[0]);
  panel.close();
  if (isAStep) history.back();
  isAStep = false;
}
