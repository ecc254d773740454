// The samples chosen to be excluded: one list for each `exclude` setting. The browser remembers them for this review.

// Each choice is an item of its own in the storage, so that no tab can write over those of another.
const STORED = `lit_mm review ${identity} `;
const lists = new Map(Object.entries(excluded).map(([setting, list]) => [setting, { ...list, chosen: new Set() }]));
const listedKey = ({ keyPrefix = "" }, key) => keyPrefix + key.slice(key.indexOf("/") + 1);
const isChosen = ({ entry, key }) => lists.get(entry.setting)?.chosen.has(listedKey(entry, key)) ?? false;

// Some browsers refuse storage to a local file. The choice then lasts until the page is closed.
function withStorage(use) {
  try {
    use(localStorage);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}

function choose(setting, keys, isWanted) {
  for (const key of keys) {
    const item = STORED + JSON.stringify([setting, key]);
    lists.get(setting).chosen[isWanted ? "add" : "delete"](key);
    withStorage((storage) => (isWanted ? storage.setItem(item, "") : storage.removeItem(item)));
  }
  showLists();
}

function readChoices() {
  withStorage((storage) => {
    for (const list of lists.values()) list.chosen.clear();
    for (const item of Object.keys(storage).filter((item) => item.startsWith(STORED))) {
      const [setting, key] = JSON.parse(item.slice(STORED.length));
      lists.get(setting).chosen.add(key);
    }
  });
  showLists();
}

function choiceBox(entry, key) {
  const list = lists.get(entry.setting), own = listedKey(entry, key);
  if (!list) return null;
  if (list.already.includes(own)) return html("small", { class: "choice" }, "already excluded");
  const box = html("input", { type: "checkbox", onchange: () => choose(entry.setting, [own], box.checked) });
  box.refresh = () => (box.checked = list.chosen.has(own));
  box.refresh();
  return html("label", { class: "choice" }, box, " Exclude");
}

function save(name, content) {
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(content, null, 1)}\n`], { type: "application/json" }));
  html("a", { href, download: name }).click();
}

function listLine(setting, { dataset, already, chosen }) {
  const [, stage, ...parts] = setting.split("."), entry = parts.slice(0, -1).join(".");
  // A run reads its list again for a resume, so one that adds to it gets another name.
  const keys = [...new Set([...already, ...[...chosen].sort()])];
  const file = `${stage}.${entry.replace(/[^\w-]/g, "_")}-exclude${already.length ? `-${keys.length}` : ""}.json`;
  const clear = () => confirm(`Forget the ${counted(chosen.size, "sample")} that you chose?`) && choose(setting, [...chosen], false);
  return html("div", {},
    html("b", {}, isolated(`${stage}.${entry}`)),
    html("span", {}, `${whole(chosen.size)} to exclude`, already.length > 0 && `, and ${whole(already.length)} excluded already`),
    html("button", { class: "save", onclick: () => save(file, { version: 2, stage, entry, dataset, keys }) }, "Save the list"),
    html("span", {}, "then train with ", html("code", {}, `${setting}=${file}`)),
    html("button", { class: "clear", onclick: clear }, "Clear"),
  );
}

function showLists() {
  for (const box of document.querySelectorAll(".choice input")) box.refresh();
  const begun = [...lists].filter(([, list]) => list.chosen.size);
  byId("lists").replaceChildren(...begun.map(([setting, list]) => listLine(setting, list)));
  byId("lists").hidden = !begun.length;
}

addEventListener("storage", readChoices);
addEventListener("pageshow", readChoices);
readChoices();
