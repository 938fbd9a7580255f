// A run's items. Only one page of rows, and the steps of one item, are ever in the document.

const ROWS = 12;
const FRAGMENT = "#item=";

const byId = (id) => document.getElementById(id);
const [search, status, rule, list, panel] = ["search", "status", "rule", "found", "item"].map(byId);
const counted = (number) => number.toLocaleString("en");
const shortened = (text) => (text.length > 300 ? `${text.slice(0, 299)}…` : text);
const named = ([step, name]) => `${name} (${step})`;

const items = JSON.parse(byId("index").textContent).map(
  ([id, status, input, result, catches, address]) => ({
    id,
    status,
    input,
    result,
    address,
    rules: catches.map(named),
    states: status === "accepted" && catches.length ? [status, "repaired"] : [status],
  }),
);
let blocks;
let found = items;
let first = 0;
let chosen;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function badge(word) {
  const made = element("span", { className: "badge" }, word);
  made.dataset.word = word;
  return made;
}

function offer(select, values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const value of [...counts.keys()].sort()) {
    select.add(new Option(`${value}: ${counted(counts.get(value))}`, value));
  }
  select.hidden = !counts.size;
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (item) =>
    (item.text ??= [item.id, item.input, item.result, ...item.rules].join("\n").toLowerCase());
  found = items.filter(
    (item) =>
      (!status.value || item.states.includes(status.value)) &&
      (!rule.value || item.rules.includes(rule.value)) &&
      words.every((word) => text(item).includes(word)),
  );
  // Whoever types a whole id means that item, however many others mention it.
  const exact = found.findIndex((item) => item.id === search.value.trim());
  if (exact > 0) found.unshift(...found.splice(exact, 1));
  turnTo(0);
}

function row(item) {
  const link = element(
    "a",
    { href: FRAGMENT + encodeURIComponent(item.id), ariaCurrent: item === chosen ? "true" : null },
    element("b", {}, item.id),
    badge(item.states.at(-1)),
    element("span", { className: "aside" }, shortened(item.input)),
  );
  return element("li", {}, link);
}

function turnTo(position) {
  first = position - (position % ROWS);
  const shown = found.slice(first, first + ROWS);
  list.replaceChildren(...shown.map(row));
  byId("count").value = found.length
    ? `${counted(first + 1)}–${counted(first + shown.length)} of ${counted(found.length)}`
    : "No items match";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + ROWS >= found.length;
}

function focusOn(position) {
  if (position < 0) return search.focus();
  if (position >= found.length) return;
  turnTo(position);
  list.children[position - first].firstChild.focus();
}

async function stepsOf({ id, address }) {
  if (!address) {
    const quoted = `'${id.replaceAll("'", "'\\''")}'`;
    const command = element("code", {}, `pinfold show ${panel.dataset.run} --item ${quoted}`);
    return element("p", { className: "notice" }, "Its steps were left out. See: ", command);
  }
  blocks ??= JSON.parse(byId("blocks").textContent);
  const bytes = Uint8Array.from(atob(blocks[address[0]]), (each) => each.charCodeAt(0));
  const unpacked = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  // This is the output of templates/item.html, where all that came from the run was escaped.
  return element("div", { innerHTML: (await new Response(unpacked).json())[address[1]] });
}

async function choose(item) {
  chosen = item;
  const position = found.indexOf(item);
  turnTo(position < 0 ? first : position);
  const steps = await stepsOf(item);
  if (chosen !== item) return;
  panel.replaceChildren(
    element("h3", {}, `Item ${item.id} `, ...item.states.map(badge)),
    element("p", { className: "aside" }, shortened(item.result)),
    steps,
  );
  panel.scrollTop = 0;
}

async function followFragment() {
  const id = new URLSearchParams(location.hash.slice(1)).get("item");
  if (id === null) return;
  const item = items.find((each) => each.id === id);
  if (item) {
    await choose(item);
  } else {
    chosen = undefined;
    panel.replaceChildren(element("p", { className: "empty" }, `This page lists no item ${id}.`));
  }
  panel.focus({ preventScroll: true });
  panel.scrollIntoView({ block: "nearest" });
}

function onKey(event) {
  const position = first + [...list.children].indexOf(event.target.parentElement);
  if (event.target === search && ["ArrowDown", "Enter"].includes(event.key)) focusOn(first);
  else if (list.contains(event.target) && event.key === "ArrowDown") focusOn(position + 1);
  else if (list.contains(event.target) && event.key === "ArrowUp") focusOn(position - 1);
  else if (panel.contains(event.target) && event.key === "Escape") focusOn(found.indexOf(chosen));
  else return;
  event.preventDefault();
}

offer(status, items.flatMap((item) => item.states));
offer(rule, items.flatMap((item) => item.rules));
for (const control of [search, status, rule]) control.addEventListener("input", filter);
byId("previous").addEventListener("click", () => turnTo(first - ROWS));
byId("next").addEventListener("click", () => turnTo(first + ROWS));
byId("items").addEventListener("keydown", onKey);
addEventListener("hashchange", followFragment);
list.addEventListener("click", ({ target }) => {
  if (target.closest("a")?.hash === location.hash) followFragment();
});
for (const link of document.querySelectorAll("[data-catch]")) {
  link.addEventListener("click", () => {
    search.value = status.value = "";
    rule.value = named(JSON.parse(link.dataset.catch));
    filter();
    if (found.length) choose(found[0]);
  });
}

turnTo(0);
if (location.hash.startsWith(FRAGMENT)) followFragment();
else if (items.length) choose(items[0]);
else panel.append(element("p", { className: "empty" }, "This run has no items."));
