// What `teamrunner ui` adds: asking the server, the list of runs, and the controls.

const stored = JSON.parse(document.getElementById("facts").textContent);
const isLive = stored === null;
const runId = new URLSearchParams(location.search).get("run");
// Twice, since a server decodes a path before it looks for slashes, and a browser resolves dots.
const runPath = `runs/${encodeURIComponent(encodeURIComponent(runId).replaceAll(".", "%2E"))}`;
const troubleWords = h("span");
const trouble = h("p.trouble", { role: "alert", hidden: "" }, troubleWords, runId !== null && h("a", { href: "./" }, "All runs"));
const RUNS_LISTED = 50;
const SETTLE_MS = 700;
const NO_TOKEN = "Open the whole address that teamrunner ui printed. It has a new token each time that it starts.";

async function ask(path, body) {
  const headers = { Authorization: `Bearer ${localStorage.token}`, "Content-Type": "application/json" };
  const response = await fetch(path, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) }).catch(() => null);
  if (!response) throw new Error("The server does not answer. Is teamrunner ui still running?");
  if (response.status === 401) throw new Error(NO_TOKEN);
  if (!response.ok) throw new Error(capital((await response.json().catch(() => ({}))).detail ?? response.statusText));
  const answer = response.status === 200 ? await response.json() : null;
  await released;
  return answer;
}

// A click is lost if its button is drawn again between the press and the release.
let released = Promise.resolve();
addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => setTimeout(resolve), { once: true });
    setTimeout(resolve, 3000);
  });
});

let lookNow = () => {};

// A large run is looked at less often, so that most of the time is the reader's.
async function keepLooking(look, pause) {
  for (;;) {
    const began = performance.now();
    let hurried = false;
    lookNow = () => (hurried = true);
    const error = await look().then(() => null, (failure) => failure);
    trouble.hidden = !error;
    troubleWords.textContent = error?.message;
    if (hurried) continue;
    await new Promise((resolve) => setTimeout((lookNow = resolve), Math.max(document.hidden ? 5000 : pause, 4 * (performance.now() - began))));
  }
}

function takeToken() {
  if (!location.hash.startsWith("#token=")) return;
  // Unlike a cookie, this goes to no other port of this machine.
  localStorage.token = location.hash.slice(7);
  history.replaceState(null, "", location.href.split("#")[0]);
  lookNow();
}

function goLive() {
  takeToken();
  addEventListener("hashchange", takeToken);
  document.addEventListener("visibilitychange", () => lookNow());
  if (runId === null) return keepLooking(listRuns, 1500);
  return keepLooking(async () => {
    const facts = await ask(`${runPath}/facts?${new URLSearchParams({ known: run?.version ?? "", after: run?.seq ?? 0 })}`);
    if (facts) draw(facts);
  }, 500);
}

// The runs

const listing = history.state ?? { status: "", after: [] };
const ENDINGS = { done: "good", waiting: "warn", interrupted: "warn", running: "busy", cancelled: "idle" };

async function listRuns() {
  const query = new URLSearchParams(Object.entries({ status: listing.status, after: listing.after.at(-1), limit: RUNS_LISTED + 1 }).filter(([, value]) => value));
  const runs = await ask(`runs?${query}`);
  const change = (changes) => () => {
    history.replaceState(Object.assign(listing, changes), "");
    lookNow();
  };
  const filter = (status) => h("button", { click: change({ status, after: [] }), "aria-pressed": String(status === listing.status) }, status || "all");
  const row = ({ id, goal, status, stop_reason, started_at }) => {
    const [name, word] = [decodeURIComponent(id), stop_reason ?? status];
    return h("li", h("a", { href: `?${new URLSearchParams({ run: name })}` },
      badge(word.replace("_", " "), ENDINGS[word] ?? "bad"),
      h("b", { dir: "auto" }, brief(goal)),
      h("span.muted", h("span.id", name), DOT, dateOf(started_at)),
    ));
  };
  const card = () => section(
    "runs",
    "Runs",
    h("div.tools", ["", "running", "waiting", "interrupted", "ended"].map(filter)),
    runs.length ? h("ul.runs", runs.slice(0, RUNS_LISTED).map(row)) : h("p.muted", listing.status ? `None is ${listing.status}.` : ["There are none yet. Start one with ", h("code", "teamrunner run GOAL"), ", and it appears here."]),
    h(
      "div.tools.foot",
      listing.after.length > 0 && h("button", { click: change({ after: listing.after.slice(0, -1) }) }, "Newer"),
      runs.length > RUNS_LISTED && h("button", { click: change({ after: [...listing.after, runs[RUNS_LISTED - 1].cursor] }) }, "Older"),
    ),
  );
  const shows = [listing, runs.map((each) => [each.cursor, each.status, each.stop_reason])];
  reconcile(main, [["masthead", null, () => h("header.masthead", h("h1", "teamrunner"))], ["runs", shows, card]]);
}

// The controls

// `send` gets the button that was pressed, and returns what to say once it has worked.
function form(send, ...content) {
  const said = h("p.said", { role: "status" });
  const submit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    const error = await send(event.submitter).then((words) => void (said.textContent = words), (failure) => failure);
    if (error) said.textContent = error.message;
    said.classList.toggle("bad", Boolean(error));
    element.ariaBusy = "false";
    lookNow();
  };
  const element = h("form.controls", { submit }, content, said);
  return element;
}

const textBox = (label, required) => h("textarea", { rows: 1, dir: "auto", placeholder: label, "aria-label": label, required: required && "" });

function answerForm({ id, kind }) {
  const box = textBox(kind === "text" ? "Your answer" : "Feedback, if you have any", kind === "text");
  const buttons = kind === "text" ? [h("button.main", "Answer")] : [h("button.main", { value: "yes" }, "Approve"), h("button", "Refuse")];
  const send = async (button) => {
    await ask(`${runPath}/answers/${encodeURIComponent(id)}`, kind === "text" ? { text: box.value } : { approved: button.value === "yes", feedback: box.value });
    return "Answered.";
  };
  return form(send, box, buttons);
}

// A question that has only just appeared, or moved, must not get a click that was meant for another.
let settling;
function settle() {
  const disable = (disabled) => main.querySelectorAll(".question button").forEach((button) => (button.disabled = disabled));
  clearTimeout(settling);
  disable(true);
  settling = setTimeout(disable, SETTLE_MS, false);
}

function runButtons() {
  const button = (selector, path, name) => h(selector, { value: path }, name);
  const buttons = [run.can.resume && button("button.main", "resume", "Resume here"), run.can.cancel && button("button", "cancel", "Cancel the run")];
  return buttons.some(Boolean) && form(({ value }) => ask(`${runPath}/${value}`, {}).then(() => ""), buttons);
}

// The box is made once, so that what is being typed survives the run's progress.
const steerBox = textBox("", true);
const steerFor = h("select", { "aria-label": "Whom it is for" });
const steerButton = h("button.main");
// What the text in the box was typed as. It is never sent as anything else without a second yes.
let isGuidance;
const steerCard = section("steer", "Steer", null, form(async () => {
  const text = steerBox.value;
  if (isGuidance !== run.can.tell) {
    isGuidance = run.can.tell;
    steering();
    throw new Error(isGuidance ? "The run is going again. Send this as guidance?" : "The run ended before this was sent.");
  }
  await (isGuidance ? ask(`${runPath}/guidance`, { text, task_id: steerFor.value || null }) : ask(`${runPath}/resume`, { message: text }));
  if (steerBox.value === text) steerBox.value = "";
  const words = isGuidance ? "Sent. The team reads it at its next step." : "The team is at work on it.";
  steering();
  return words;
}, steerBox, steerFor, steerButton));

function steering() {
  const { tell, followUp } = run.can;
  if (!steerBox.value) isGuidance = tell;
  steerBox.placeholder = steerBox.ariaLabel = isGuidance ? "Guidance for the team" : "Ask the team for more";
  steerButton.textContent = isGuidance ? "Send" : "Follow up";
  steerButton.disabled = !(isGuidance || followUp);
  // The one that is chosen stays, so that guidance for it cannot go to all.
  const ids = run.tasks.filter((task) => task.id === steerFor.value || !["done", "replaced"].includes(task.status)).map((task) => task.id);
  reconcile(steerFor, ["", ...ids].map((id) => [id, null, () => h("option", { value: id }, id ? `For ${brief(id, 40)}` : "For all")]));
  steerFor.hidden = !tell || !ids.length;
  steerCard.hidden = !(tell || followUp || steerBox.value);
  return steerCard;
}
