
// Sorts and filters the table of incidents.

const incidentRows = [...document.querySelectorAll("#incident-list details")];
const sorters = document.querySelectorAll("[data-by]");

for (const sorter of sorters) {
  sorter.addEventListener("click", () => {
    const key = sorter.dataset.by;
    document.getElementById("incident-list").append(...[...incidentRows].sort((a, b) => b.dataset[key] - a.dataset[key]));
    for (const other of sorters) other.setAttribute("aria-pressed", other === sorter);
  });
}

document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const row of incidentRows) {
    const texts = [...row.querySelectorAll(".fault")].map((fault) => fault.textContent.toLowerCase());
    row.hidden = wanted !== "" && !texts.some((text) => text.includes(wanted));
  }
});

document.getElementById("incident-list")?.addEventListener("click", ({ target }) => {
  if (!target.dataset.show) return;
  show(whole);
  showIncident(plot.incidents[target.dataset.show - 1]);
  svg.parentElement.scrollIntoView();
});
