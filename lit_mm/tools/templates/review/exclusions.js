// The samples chosen to be excluded: one list for each `exclude` setting. The browser remembers them for this review.

const STORED = `lit_mm review ${identity}`;
const lists = new Map(Object.entries(excluded).map(([setting, already]) => [setting, { already, chosen: new Set() }]));
const withoutEntry = (key) => key.slice(key.indexOf("/") + 1);
const isChosen = (setting, key) => lists.get(setting)?.chosen.has(withoutEntry(key)) ?? false;

// Some browsers refuse storage to a local file. The choice then lasts until the page is closed.
function withStorage(use) {
  try {
    use(localStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}

function choiceBox(setting, key) {
  const list = lists.get(setting), own = withoutEntry(key);
  if (!list) return null;
  if (list.already.includes(own)) return html("small", { class: "choice" }, "already excluded");
  const onchange = () => {
    box.checked ? list.chosen.add(own) : list.chosen.delete(own);
    choiceChanged();
  };
  const box = html("input", { type: "checkbox", onchange });
  box.refresh = () => (box.checked = list.chosen.has(own));
  box.refresh();
  return html("label", { class: "choice" }, box, " Exclude");
}

function choiceChanged() {
  const chosen = [...lists].map(([setting, list]) => [setting, [...list.chosen]]);
  withStorage((storage) => storage.setItem(STORED, JSON.stringify(chosen)));
  for (const box of document.querySelectorAll(".choice input")) box.refresh();
  showLists();
}

function save(name, content) {
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(content, null, 1)}\n`], { type: "application/json" }));
  html("a", { href, download: name }).click();
}

function listLine(setting, { already, chosen }) {
  const entry = setting.split(".").slice(2, -1).join(".");
  const file = `${entry.replace(/[^\w-]/g, "_")}-exclude.json`;
  const keys = [...new Set([...already, ...chosen])];
  const clear = () => {
    if (!confirm(`Forget the ${counted(chosen.size, "sample")} that you chose?`)) return;
    chosen.clear();
    choiceChanged();
  };
  return html("div", {},
    html("b", {}, isolated(entry)),
    html("span", {}, `${whole(chosen.size)} to exclude`, already.length > 0 && `, and ${whole(already.length)} excluded already`),
    html("button", { class: "save", onclick: () => save(file, { version: 2, entry, keys }) }, "Save the list"),
    html("span", {}, "then train with ", html("code", {}, `${setting}=${file}`)),
    html("button", { class: "clear", onclick: clear }, "Clear"),
  );
}

function showLists() {
  const begun = [...lists].filter(([, list]) => list.chosen.size);
  byId("lists").replaceChildren(...begun.map(([setting, list]) => listLine(setting, list)));
  byId("lists").hidden = !begun.length;
}

withStorage((storage) => {
  for (const [setting, keys] of JSON.parse(storage.getItem(STORED) ?? "[]")) lists.get(setting).chosen = new Set(keys);
});
showLists();
