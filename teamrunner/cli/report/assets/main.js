// The order of the page. Each part is drawn again when what it shows has changed.

const main = h("main");

function draw(facts) {
  const asked = () => String(run?.questions.map(({ id }) => id));
  const [before, hadFocus] = [asked(), main.contains(document.activeElement)];
  if (facts) adopt(facts);
  isStale = false;
  const moved = [run.seq, run.label, run.seconds];
  document.title = `${run.label}: ${brief(run.goal, 100)}`;
  tip.hidden = true;
  reconcile(main, [
    ["masthead", run.began, masthead],
    ["outcome", [run.headline, run.causes, run.warnings, run.next, run.can], outcome],
    ...run.questions.map((asked) => [`question ${asked.id}`, null, () => question(asked)]),
    ["figures", moved, figures],
    ["board", moved, () => board()],
    ["steer", [run.can, run.seq], () => isLive && steering()],
    ["output", [run.output, run.label], output],
    ["breakdowns", moved, breakdowns],
    ["timeline", moved, timeline],
    ["graph", run.tasks.map((task) => task.status), graph],
    ["costs", moved, costs],
    ["inbox", run.inbox, inbox],
    ["settings", [run.settings, run.cutTo, run.spans.length > 0], settings],
  ]);
  followAddress();
  if (isLive && asked() !== before) settle();
  if (hadFocus && document.activeElement === document.body) main.querySelector(".question textarea, #outcome:not(:has(~ .question))")?.focus({ preventScroll: true });
}

document.addEventListener("selectionchange", () => isStale && run && getSelection().isCollapsed && released.then(() => draw()));

document.body.append(trouble, main, panel, tip);
if (isLive) goLive();
else draw(stored);
