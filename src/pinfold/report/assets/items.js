// A run's items. Only one page of rows, and the steps of one item, are ever in the document.

const ROWS = 12;
const FRAGMENT = "#item=";
const TITLES = { item: "Item", part: "Part", group: "Group" };

const byId = (id) => document.getElementById(id);
const [search, kind, status, rule] = ["search", "kind", "status", "rule"].map(byId);
const [list, panel] = ["found", "item"].map(byId);
const counted = (number) => number.toLocaleString("en");
const shortened = (text) => (text.length > 300 ? `${text.slice(0, 299)}…` : text);
const named = ([step, name]) => `${name} (${step})`;

const items = JSON.parse(byId("index").textContent).map(
  ([id, kind, states, input, result, catches, address]) => ({
    id,
    kind,
    states,
    input,
    result,
    address,
    rules: catches.map(named),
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
  select.length = 1;
  for (const value of [...counts.keys()].sort()) {
    select.add(new Option(`${value}: ${counted(counts.get(value))}`, value));
  }
  select.hidden = !counts.size;
}

// Parts are listed apart, so that a count is never of documents and pages together.
const isOf = (wanted, item) => (wanted ? item.kind === wanted : item.kind !== "part");

function offerKinds() {
  const has = (wanted) => items.some((item) => item.kind === wanted);
  const labels = { "": has("group") ? "Items and groups" : "Items", group: "Groups", part: "Parts" };
  for (const [value, label] of Object.entries(labels)) {
    const count = items.filter((item) => isOf(value, item)).length;
    if (count) kind.add(new Option(`${label}: ${counted(count)}`, value));
  }
  kind.hidden = !has("group") && !has("part");
}

function showKind(value) {
  kind.value = value;
  const shown = items.filter((item) => isOf(value, item));
  offer(status, shown.flatMap((item) => item.states));
  offer(rule, shown.flatMap((item) => item.rules));
  status.value = rule.value = "";
  filter();
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (item) =>
    (item.text ??= [item.id, item.input, item.result, ...item.rules].join("\n").toLowerCase());
  found = items.filter(
    (item) =>
      (isOf(kind.value, item) || item.id === search.value.trim()) &&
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
    element("span", { className: "aside" }, shortened(item.input || item.result)),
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
    element("h3", {}, `${TITLES[item.kind]} ${item.id} `, ...item.states.map(badge)),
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

kind.addEventListener("input", () => showKind(kind.value));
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
    const caught = named(JSON.parse(link.dataset.catch));
    search.value = "";
    showKind(items.find((item) => item.rules.includes(caught))?.kind === "part" ? "part" : "");
    rule.value = caught;
    filter();
    if (found.length) choose(found[0]);
  });
}

offerKinds();
showKind("");
if (location.hash.startsWith(FRAGMENT)) followFragment();
else if (items.length) choose(found[0] ?? items[0]);
else panel.append(element("p", { className: "empty" }, "This run has no items."));
