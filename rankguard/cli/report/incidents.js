
// Sorts and filters the table of incidents.

const cases = [...document.querySelectorAll("#cases details")];
const sorters = document.querySelectorAll("[data-by]");

for (const sorter of sorters) {
  sorter.addEventListener("click", () => {
    const key = sorter.dataset.by;
    document.getElementById("cases").append(...[...cases].sort((a, b) => b.dataset[key] - a.dataset[key]));
    for (const other of sorters) other.setAttribute("aria-pressed", other === sorter);
  });
}

document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const row of cases) {
    row.hidden = ![...row.querySelectorAll(".fault")].some((fault) => fault.textContent.toLowerCase().includes(wanted)) && wanted !== "";
  }
});

document.getElementById("cases")?.addEventListener("click", ({ target }) => {
  if (!target.dataset.show) return;
  show(whole);
  showIncident(plot.incidents[target.dataset.show - 1]);
  svg.parentElement.scrollIntoView();
});
