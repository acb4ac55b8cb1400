// Making elements. Text only ever becomes a text node or an attribute, and is never parsed.

function filled(element, classes, parts) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false || part === "") continue;
    if (part instanceof Node || typeof part !== "object") {
      element.append(part);
      continue;
    }
    for (const [name, value] of Object.entries(part)) {
      if (typeof value === "function") element.addEventListener(name, value);
      // The policy forbids style attributes, and allows this.
      else if (name === "style") Object.assign(element.style, value);
      else if (value !== false) element.setAttribute(name, value);
    }
  }
  return element;
}

// h("p.note", {id: "x"}, "text", child): objects are attributes and listeners, and the rest content.
function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag), classes, parts);
}

function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

function section(id, title, tools, ...content) {
  const head = h("header", h("h2", { id: `${id}-title` }, title), tools);
  return h("section.card", { id, "aria-labelledby": `${id}-title` }, head, content);
}

// Long text scrolls, so a keyboard has to be able to reach it.
const block = (text, kind = "prose") => h(`pre.${kind}`, { tabindex: 0 }, text);

function copyButton(text, name) {
  const button = h("button.copy", { type: "button", "aria-label": `Copy ${name}`, "aria-live": "polite" }, "Copy");
  const say = (word) => {
    button.textContent = word;
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const copy = async () => navigator.clipboard.writeText(text);
  return filled(button, [], [{ click: () => copy().then(() => say("Copied"), () => say("Select it to copy")) }]);
}

// A node of Markdown is text, or a tag with its attributes and children. Python chose the tags.
function marked(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  if (tag === "pre") return h("div.snippet", block(children[0], "code"), copyButton(children[0], "the code"));
  if (/^h\d$/.test(tag)) return h(`p.${tag}`, { role: "heading", "aria-level": 2 + Number(tag[1]), dir: "auto" }, children.map(marked));
  const element = h(tag, attributes, /^(p|[ou]l|t[dh])$/.test(tag) && { dir: "auto" }, children.map(marked));
  return tag === "table" ? h("div.scroller", { tabindex: 0 }, element) : element;
}

const documentOf = (text, nodes) => (nodes ? h("div.document", nodes.map(marked)) : h("pre.plain", text));

// Puts `fresh` in the place of `old`, as the reader left that: opened, scrolled and focused.
function swap(old, fresh) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const reachable = "a, button, summary, [tabindex], [role=button]";
  const opened = all(old, "details").map((each) => each.open);
  const scrolled = all(old, ".scroller, pre").map((each) => [each.scrollLeft, each.scrollTop]);
  const active = document.activeElement;
  const alike = (root) => all(root, reachable).filter((each) => ["tagName", "value", "href"].every((name) => each[name] === active[name]));
  const focus = alike(old).indexOf(active);
  old.replaceWith(fresh);
  opened.forEach((open, n) => fresh.querySelectorAll("details")[n]?.show(open));
  all(fresh, ".scroller, pre").forEach((each, n) => scrolled[n]?.some(Boolean) && each.scrollTo(...scrolled[n]));
  const target = focus >= 0 && alike(fresh)[focus];
  if (target) target.tabIndex = 0;
  if (target) target.focus({ preventScroll: true });
}

// Whether a part was left as it was, because text in it is selected.
let isStale = false;
const isSelected = (element) => !getSelection().isCollapsed && getSelection().containsNode(element, true);

// Keeps `parent`'s children in step with `parts`, each a name, what it shows, and how to make it.
// One is made again only when that has changed, and never while text in it is selected.
function reconcile(parent, parts) {
  const old = new Map([...parent.children].map((child) => [child.partName, child]));
  let place = parent.firstElementChild;
  const names = new Set(parts.map(([name]) => name));
  for (const [name, child] of old) {
    if (names.has(name)) continue;
    if (child === place) place = place.nextElementSibling;
    child.remove();
  }
  for (const [name, shows, make] of parts) {
    const key = JSON.stringify(shows);
    const had = old.get(name);
    if (had && had === place) place = place.nextElementSibling;
    else if (had) {
      const active = document.activeElement;
      if (parent.insertBefore(had, place).contains(active)) active.focus({ preventScroll: true });
    }
    if (had?.partKey === key) continue;
    if (had && isSelected(had)) {
      isStale = true;
      continue;
    }
    const element = Object.assign(make() || h("div", { hidden: "" }), { partName: name, partKey: key });
    if (!had) parent.insertBefore(element, place);
    else if (had !== element) swap(had, element);
  }
}

// What is inside is made when it is first opened.
function disclosure(summary, content, open = false) {
  const element = h("details", h("summary", summary));
  const fill = () => element.childElementCount === 1 && filled(element, [], [content()]);
  element.addEventListener("toggle", fill);
  element.show = (shown) => (element.open = shown) && fill();
  element.show(open);
  return element;
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const most = (items, value) => items.reduce((top, item) => Math.max(top, value(item)), 0);
const share = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;

const tip = h("div.tip", { "aria-hidden": true, hidden: "" });

function showTip(element, lines) {
  tip.replaceChildren(h("b", lines[0]), ...lines.slice(1).map((line) => h("div", line)));
  tip.hidden = false;
  const box = element.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = box.top - tip.offsetHeight - 8;
  tip.style.left = `${Math.max(8, Math.min(box.left, room)) + scrollX}px`;
  tip.style.top = `${(above > 0 ? above : box.bottom + 8) + scrollY}px`;
}

// Makes a chart of thousands of marks one stop for Tab, with the arrow keys moving inside it.
// `marks` maps each element to its item, and `beside(item, key)` gives the item that a key leads to.
function explorable(chart, marks, { describe, beside, open, point = () => {} }) {
  const elements = new Map([...marks].map(([element, item]) => [item, element]));
  let stop = marks.keys().next().value;
  stop?.setAttribute("tabindex", 0);
  const markOf = (event) => event.target.closest("[role=button]");
  const moveTo = (element) => {
    stop.setAttribute("tabindex", -1);
    (stop = element).setAttribute("tabindex", 0);
    stop.focus();
  };
  const enter = (event) => {
    const element = markOf(event);
    if (!element) return;
    showTip(element, describe(marks.get(element)));
    point(marks.get(element));
  };
  const leave = () => {
    tip.hidden = true;
    point(null);
  };
  const click = (event) => {
    const element = markOf(event);
    if (!element) return;
    moveTo(element);
    leave();
    open(marks.get(element));
  };
  const keydown = (event) => {
    const element = markOf(event);
    if (!element || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Escape") return leave();
    if (event.key === "Enter" || event.key === " ") click(event);
    else if (!/^(Arrow|Home|End)/.test(event.key)) return;
    else moveTo(elements.get(beside(marks.get(element), event.key)) ?? element);
    event.preventDefault();
  };
  const listeners = { pointerover: enter, focusin: enter, pointerout: leave, focusout: leave };
  return filled(chart, [], [listeners, { click, keydown }]);
}

// In `lines` of items, the one next to `item` in its own line, or the nearest in the next line.
function neighbour(lines, item, key, [back, on, before, after], position) {
  const at = lines.findIndex((line) => line.includes(item));
  const line = lines[at];
  if (key === "Home" || key === "End") return line.at(key === "Home" ? 0 : -1);
  if (key === back || key === on) return line[line.indexOf(item) + (key === on ? 1 : -1)];
  const distance = (other) => Math.abs(position(other) - position(item));
  const next = lines[at + { [before]: -1, [after]: 1 }[key]];
  return next?.reduce((best, other) => (distance(other) < distance(best) ? other : best));
}

