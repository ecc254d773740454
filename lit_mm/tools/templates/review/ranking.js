// The table of entries, and the list of samples with its filters. Cards are made as the reader scrolls to them.

const CARDS_AT_ONCE = 20;
const filters = byId("filters").elements, list = document.querySelector("main");
const endWatcher = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && showMore(), { rootMargin: "600px" });
let matches = [];

function showEntries() {
  const total = entries.reduce((sum, entry) => sum + entry.count, 0);
  const skipped = entries.reduce((sum, entry) => sum + entry.skippedCount, 0);
  const pictured = Object.keys(picturesOfRows).length;
  const summary = [
    `${counted(total, isComparison ? "changed sample" : "sample")} in ${counted(entries.length, "entry", "entries")}`,
    samples.length < total && `the first ${whole(samples.length)} are listed`,
    detailLines.length < samples.length && `${whole(detailLines.length)} with their text`,
    samples.some((sample) => sample.imageCount && !picturesOfRows[sample.row]) && `${whole(pictured)} with pictures`,
    skipped > 0 && `${whole(skipped)} could not be used`,
  ];
  const cells = (tag, values) => html("tr", {}, values.map((value) => html(tag, {}, isolated(value))));
  const row = ({ label, task, count, meanLoss, rankedBy }) =>
    cells("td", isComparison ? [label, whole(count), rankedBy] : [label, task, whole(count), meanLoss == null ? "" : figures(meanLoss), rankedBy]);
  const skippedOf = ({ label, skipped, skippedCount }) => skippedCount > 0 && [
    html("h2", {}, isolated(label), `: ${counted(skippedCount, "sample")} could not be used`),
    html("ul", {}, skipped.map(([key, cause]) => html("li", {}, isolated(key), ": ", isolated(cause))), skippedCount > skipped.length && html("li", {}, "…")),
  ];
  byId("entries").querySelector("summary").textContent = summary.filter(Boolean).join("; ");
  const header = isComparison ? ["entry", "changed samples", "by"] : ["entry", "task", "samples", "mean loss", "ranked by"];
  filled(byId("entries"), {}, [
    html("table", {}, cells("th", header), entries.map(row)),
    entries.map(skippedOf),
  ]);
}

// Options are known by their place, as any text, even an empty one, can be a value. The first option is "all".
function offer(select, values, nameOf) {
  const before = picked(select);
  select.values = values;
  select.replaceChildren(html("option", {}, "all"));
  filled(select, {}, values.map((value, place) => html("option", {}, nameOf(value, place))));
  select.selectedIndex = values.indexOf(before) + 1;
  select.parentNode.hidden = !values.length;
}

const picked = (select) => select.values?.[select.selectedIndex - 1];
const samplesOfEntry = () => entries.find((entry) => entry.label === picked(filters.entry))?.samples ?? samples;

function offerFilters() {
  const kinds = [
    [filters.verdict, (sample) => sample.verdict || []],
    [filters.category, (sample) => sample.categories],
    [filters.group, (sample) => sample.group ?? []],
  ];
  for (const [select, valuesOf] of kinds) {
    const counts = new Map();
    for (const value of samplesOfEntry().flatMap(valuesOf)) counts.set(value, (counts.get(value) ?? 0) + 1);
    const values = [...counts.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
    offer(select, values, (value) => `${value} (${whole(counts.get(value))})`);
  }
  const ranksBoxes = samplesOfEntry().some((sample) => sample.entry.rankedBoxes);
  filters.unit.parentNode.hidden = !ranksBoxes;
  if (!ranksBoxes) filters.unit.value = "samples";
}

function searchedText(sample) {
  const { prompt, truths, rejected, prediction, earlier } = detailsOf(sample);
  return (sample.searched ??= [sample.key, prompt, ...truths, rejected, prediction, earlier?.prediction].join("\n").toLowerCase());
}

// Pairs of a sample and, where single boxes are ranked, one of its true boxes.
function matching() {
  const category = picked(filters.category), group = picked(filters.group), search = filters.search.value.toLowerCase();
  const found = samplesOfEntry().filter((sample) =>
    (category === undefined || sample.categories.includes(category))
    && [undefined, sample.verdict].includes(picked(filters.verdict))
    && (group === undefined || sample.group === group)
    && (!filters.chosen.checked || isChosen(sample))
    && (!search || searchedText(sample).includes(search)));
  if (filters.unit.value === "samples") return found.map((sample) => [sample]);
  return found
    .flatMap((sample) => detailsOf(sample).trueBoxes.map((box) => [sample, box]))
    .filter(([, box]) => box.rank != null && (category === undefined || box.category === category))
    .sort(([, one], [, other]) => one.rank - other.rank);
}

function showMore() {
  const shown = list.children.length;
  list.append(...matches.slice(shown, shown + CARDS_AT_ONCE).map(([sample, box]) => sampleCard(sample, box)));
  for (const key of byId("legend").children) key.hidden = !list.querySelector(key.dataset.explains);
  byId("more").hidden = list.children.length === matches.length;
  // Watching anew also reports an end of the list that has stayed in view.
  endWatcher.disconnect();
  endWatcher.observe(byId("more"));
}

// The filters are kept in the page's address, so that each tab has its own, and a reload or a link brings them back.
const SELECTS = ["entry", "verdict", "category", "group"];

function storeFilters() {
  const values = {
    ...Object.fromEntries(SELECTS.map((name) => [name, picked(filters[name])])),
    boxes: filters.unit.value === "boxes" || undefined,
    chosen: filters.chosen.checked || undefined,
    search: filters.search.value || undefined,
  };
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value !== undefined));
  history.replaceState(null, "", `#${query}`);
}

function restoreFilters() {
  const query = new URLSearchParams(location.hash.slice(1));
  filters.unit.value = query.has("boxes") ? "boxes" : "samples";
  filters.chosen.checked = query.has("chosen");
  filters.search.value = query.get("search") ?? "";
  for (const name of SELECTS) {
    filters[name].selectedIndex = filters[name].values.indexOf(query.get(name)) + 1;
    if (name === "entry") offerFilters();
  }
  showRanking();
}

function showRanking() {
  storeFilters();
  matches = matching();
  const count = filters.unit.value === "boxes" ? counted(matches.length, "box", "boxes") : counted(matches.length, "sample");
  byId("count").value = matches.length ? `${count}, ${isComparison ? "largest change" : "worst"} first` : "Nothing matches";
  list.replaceChildren();
  showMore();
  if (byId("ranking").getBoundingClientRect().top < 0) byId("ranking").scrollIntoView();
}

byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("change", ({ target }) => {
  if (target === filters.entry) offerFilters();
  if (target !== filters.search) showRanking();
});
filters.search.addEventListener("input", showRanking);
byId("more").addEventListener("click", showMore);
addEventListener("hashchange", restoreFilters);

showEntries();
offer(filters.entry, entries.map((entry) => entry.label), (label, place) => `${label} (${whole(entries[place].count)})`);
filters.chosen.parentNode.hidden = !lists.size;
restoreFilters();
