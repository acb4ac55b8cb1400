// The order of the page. Each part is drawn again when what it shows has changed.

const main = h("main");

function draw(facts) {
  adopt(facts);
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
}

document.body.append(trouble, main, panel, tip);
if (isLive) goLive();
else draw(stored);
