const body = document.querySelector("#concepts tbody");
const headings = [...document.querySelectorAll("#concepts th")];
const searchBox = document.querySelector("#concepts input");
const command = document.querySelector(".command code");
const copyButton = document.querySelector(".command button");
const COPY_LABEL_TIMEOUT_MS = 1500;

const termsByRow = new Map(
  [...body.rows].map((row) => {
    const classes = JSON.parse(row.dataset.classes);
    const terms = [...JSON.parse(row.dataset.terms), ...classes, ...classes.flatMap((name) => name.split(", "))];
    return [row, terms.map((term) => term.toLowerCase())];
  }),
);

function resetScroll() {
  body.closest(".scroll").scrollTop = 0;
}

function filterRows() {
  const query = searchBox.value.trim().toLowerCase();
  const hasExactMatch = [...termsByRow.values()].some((terms) => terms.includes(query));
  let matchCount = 0;
  for (const [row, terms] of termsByRow) {
    row.hidden = !terms.some((term) => (hasExactMatch ? term === query : term.includes(query)));
    matchCount += !row.hidden;
  }
  document.querySelector("#concepts [role=status]").textContent = matchCount ? "" : "No concept matches.";
  resetScroll();
}

function updateCommand() {
  const getValues = (selector) => [...document.querySelectorAll(selector)].map((input) => input.value);
  const ids = getValues("[name=suspect]:checked");
  const excluded = getValues("details:has([name=suspect]:checked) [name=member]:not(:checked)");
  const words = ["iid-correct suppress", ...ids, ...excluded.map((id) => `--exclude ${id}`)];
  command.textContent = ids.length ? words.join(" ") : "Select a suspect to build its command.";
  copyButton.hidden = !ids.length;
}

searchBox.addEventListener("input", filterRows);
// A fixed height keeps the page in position while the rows are filtered.
searchBox.addEventListener("focus", () => {
  const container = body.closest(".scroll");
  container.style.minHeight ||= `${container.offsetHeight}px`;
});
document.addEventListener("change", updateCommand);
// The browser restores form values after the script has run.
addEventListener("pageshow", () => setTimeout(() => (filterRows(), updateCommand())));
updateCommand();

headings.forEach((heading, column) => {
  heading.querySelector("button")?.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compareCells = (a, b) =>
      a.dataset.value ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent);
    body.append(...[...body.rows].sort((a, b) => sign * compareCells(a.cells[column], b.cells[column])));
    resetScroll();
  });
});

copyButton.addEventListener("click", async () => {
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    copyButton.textContent = "Copied";
  } catch {
    copyButton.textContent = "Selected"; // Plain HTTP has no clipboard.
  }
  setTimeout(() => (copyButton.textContent = "Copy"), COPY_LABEL_TIMEOUT_MS);
});
