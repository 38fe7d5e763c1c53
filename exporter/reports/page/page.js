const form = document.querySelector("form");
const search = form.querySelector("input");
const filters = [...form.querySelectorAll("select")];
const table = document.querySelector("#ops");
const titles = [...table.querySelectorAll(".titles th")];
const rows = [...table.tBodies[0].rows].map((element) => ({
  element,
  text: [...element.cells].map((cell) => cell.textContent).join("\n").toLowerCase(),
  choices: JSON.parse(element.dataset.choices),
}));

function showRows() {
  const words = search.value.toLowerCase().split(/\s+/);
  const chosen = filters.map((filter) => filter.value).filter(Boolean);
  for (const { element, text, choices } of rows) {
    const isChosen = !chosen.length || choices.some((set) => chosen.every((choice) => set.includes(choice)));
    element.hidden = !(isChosen && words.every((word) => text.includes(word)));
  }
  const count = rows.filter((row) => !row.element.hidden).length;
  form.querySelector("output").value = `${count} of ${rows.length}`;
  document.querySelector("#nothing").hidden = count > 0;
}

function showColumns() {
  const passedOver = filters
    .filter((filter) => filter.value)
    .flatMap((filter) => [...filter.options].filter((option) => option.value && !option.selected))
    .map((option) => option.value);
  titles.forEach((title, index) => {
    const hidden = passedOver.includes(title.dataset.onlyFor);
    if (title.hidden === hidden) return;
    for (const cell of [title, ...rows.map((row) => row.element.cells[index])]) cell.hidden = hidden;
  });
  for (const group of table.querySelectorAll(".groups th")) {
    const count = titles.filter((title) => !title.hidden && title.dataset.group === group.textContent).length;
    group.hidden = count === 0;
    group.colSpan = count;
  }
}

function update() {
  showRows();
  showColumns();
}

form.addEventListener("input", update);
form.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("pageshow", update); // after the browser has restored the form
form.hidden = false;
