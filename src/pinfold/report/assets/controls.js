// What any page may have: tables with filters, commands to copy, and "/" to search.

const ROWS_AT_FIRST = 15;

function filterable(card) {
  const search = card.querySelector("input");
  const choices = [...card.querySelectorAll("select")];
  const showAll = card.querySelector(".pager button");
  const rows = [...card.querySelectorAll("tbody tr")].map((row) => ({
    row,
    text: `${row.textContent} ${row.dataset.ids ?? ""}`.toLowerCase(),
  }));
  let most = ROWS_AT_FIRST;

  function update() {
    const words = search.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const { row, text } of rows) {
      const wanted =
        words.every((word) => text.includes(word)) &&
        choices.every(({ name, value }) => !value || row.dataset[name] === value);
      row.hidden = !wanted || ++matches > most;
    }
    showAll.hidden = matches <= most;
    card.querySelector("output").value = matches
      ? `Showing ${Math.min(matches, most).toLocaleString("en")} of ${matches.toLocaleString("en")}`
      : `No ${card.dataset.filtered} match`;
  }

  card.addEventListener("input", update);
  showAll.addEventListener("click", () => {
    most = Infinity;
    update();
  });
  update();
}

async function copy(button) {
  const command = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch {
    // A page served over plain HTTP has no clipboard, so leave the command ready for Ctrl+C.
    getSelection().selectAllChildren(command);
  }
}

document.querySelectorAll("[data-filtered]").forEach(filterable);

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  const typing = event.target.matches("input") || event.ctrlKey || event.metaKey;
  if (event.key === "/" && search && !typing) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});
