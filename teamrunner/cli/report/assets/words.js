// Numbers and names as the page shows them, and the links between the facts.

let run = null;

function adopt(facts) {
  // The details of a call that has ended are sent once.
  facts.spans.forEach((span, n) => (span.details ??= run.spans[n].details));
  run = facts;
  for (const owner of [...run.tasks, ...run.members]) owner.spans = [];
  for (const task of run.tasks) task.dependents = [];
  run.spans.forEach((span, place) => {
    Object.assign(span, { place, task: run.tasks[span.task], member: run.members[span.member], seconds: span.end - span.start });
    span.task?.spans.push(span);
    span.member.spans.push(span);
  });
  for (const task of run.tasks) {
    for (const name of ["needs", "replacedBy", "blockedBy"]) task[name] = (task[name] ?? []).map((place) => run.tasks[place]);
    for (const needed of task.needs) needed.dependents.push(task);
    for (const replacement of task.replacedBy) (replacement.replaces ??= []).push(task);
  }
  for (const owner of [...run.tasks, ...run.members]) owner.seconds = sum(owner.spans, (span) => span.seconds);
}

const ACTIVITIES = {
  plan: "Planning",
  approval: "Plan approval",
  work: "Work",
  wasted: "Rejected work",
  tests: "Blind tests",
  check: "Checks",
  record: "Recording the change",
  review: "Review",
  land: "Landing",
  output: "Writing the output",
  final: "Final checks",
  other: "Between calls",
};
const OUTCOMES = {
  plan: { ok: "planned" },
  approval: { ok: "approved", rejected: "sent back" },
  work: { ok: "submitted" },
  tests: { ok: "written" },
  check: { ok: "passed", rejected: "failed" },
  record: { ok: "recorded" },
  review: { ok: "approved", failed: "no verdict" },
  land: { ok: "landed", rejected: "could not land" },
  output: { ok: "written" },
  final: { ok: "passed", rejected: "failed" },
};
const TONES = {
  ok: "good", failed: "bad", cut: "warn", open: "busy",
  done: "good", rejected: "bad", blocked: "warn", interrupted: "warn", waiting: "warn",
  "to do": "idle", replaced: "idle",
  Done: "good", "Not done": "bad", Interrupted: "warn", Waiting: "warn", Answered: "warn",
};
const MARKS = { good: "\u2713", bad: "\u2715", warn: "!", busy: "\u25cf", idle: "\u25cb" };
const DOT = " \u00b7 ";
const NONE = "\u2013";

const toneOf = (word) => TONES[word] ?? "busy";
const wentBadly = (span) => span.outcome === "rejected" || span.outcome === "failed";
const outcomeOf = (span) =>
  OUTCOMES[span.kind][span.outcome] ?? { cut: "interrupted", open: "in flight" }[span.outcome] ?? span.outcome;

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const number = (value) => WHOLE.format(value ?? 0);
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) =>
  part && part < whole / 100 ? "<1%" : `${Math.round(whole ? (100 * part) / whole : 0)}%`;

function duration(seconds) {
  if (seconds < 0.9995) return seconds ? `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))} ms` : "0 s";
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))} s`;
  const [large, small, unit, ratio] =
    seconds < 3599.5 ? ["min", "s", 1, 60] : seconds < 172800 ? ["h", "min", 60, 60] : ["d", "h", 3600, 24];
  const count = Math.round(seconds / unit);
  return `${Math.floor(count / ratio)} ${large}${count % ratio ? ` ${count % ratio} ${small}` : ""}`;
}

function dollars({ usd = 0, unpriced }) {
  if (!usd) return unpriced ? "unknown" : "$0";
  const amount = usd >= 1 ? CENTS.format(usd) : usd < 0.0001 ? "<$0.0001" : `$${usd.toFixed(usd < 0.01 ? 4 : 3)}`;
  return unpriced ? `${amount}+` : amount;
}

// Dollars where prices are known, else tokens, else calls.
const measureName = () => ({ usd: "Cost", tokens: "Tokens", calls: "Calls" })[run.measure];
const amountOf = (owner) => owner.spend[run.measure] ?? 0;
const amount = (owner) => (run.measure === "usd" ? dollars(owner.spend) : number(amountOf(owner)));
const spent = ({ spend }) => [spend.tokens && counted(spend.tokens, "token"), spend.usd && dollars(spend)];
const joined = (...parts) => parts.flat().filter(Boolean).join(DOT);

function brief(text, limit = 200) {
  const line = text.slice(0, limit).replace(/\s+/g, " ").trim();
  return text.length > limit ? `${line}\u2026` : line;
}

const badge = (word, tone = toneOf(word)) =>
  h(`span.badge.${tone}`, h("i", { "aria-hidden": true }, MARKS[tone]), word);
const swatch = (activity) => h(`i.swatch.${activity}`);
const addressOf = (task) => `#task=${encodeURIComponent(task.id)}`;
const taskLink = (task) => h("a.id", { href: addressOf(task) }, task.id);
const taskLinks = (tasks = []) => tasks.flatMap((task, n) => [n > 0 && ", ", taskLink(task)]);
const dateOf = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const meter = (part, whole) => h("span.meter", h("i", { style: { width: share(part, whole) } }));

