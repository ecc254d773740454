// One sample as a card: its pictures with their boxes, and its texts.

const MOST_LABELS = 6, MOST_TAGS = 8, SUSPECT_SHARE = 0.1;
const absent = (text) => html("p", { class: "absent" }, text);
const fact = (name, value, before) =>
  value != null && html("span", {}, isolated(name), " ", before != null && `${figures(before)} → `, html("b", {}, figures(value)));

// A shape is { kind, outline, label, about, isNamed }; an outline of two numbers is a point.
function shapeElement({ kind, outline, label, about, isNamed }, crowded) {
  const xs = outline.filter((_, place) => place % 2 === 0), ys = outline.filter((_, place) => place % 2 === 1);
  // True boxes are labelled at the top and predicted ones at the bottom, as the two often coincide.
  const [y, dy] = kind === "predicted" ? [Math.max(...ys), "-.35em"] : [Math.min(...ys), "1em"];
  return svg("g", { class: `shape ${kind}${isNamed ? " named" : crowded ? " crowded" : ""}` },
    svg("title", {}, about ?? label),
    xs.length === 1 ? svg("circle", { cx: xs[0], cy: ys[0], r: 3 }) : svg("polygon", { points: outline.join(" ") }),
    svg("text", { x: Math.min(...xs), y, dx: ".25em", dy }, label),
  );
}

function pictureElement({ source, size, name, problem }, shapes, key, [mostWidth, mostHeight]) {
  if (problem) return absent(`No picture: ${problem}`);
  const [width, height] = size, scale = Math.min(mostWidth / width, mostHeight / height);
  const shown = { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale };
  return html("button", { class: "enlarge", title: "Enlarge", "data-title": visible(name ? `${key} · ${name}` : key) },
    svg("svg", { ...shown, style: `--unit: ${1 / scale}`, role: "img", "aria-label": "The sample's image" },
      svg("image", { href: source, width, height, preserveAspectRatio: "none" }),
      shapes.map((shape) => shapeElement(shape, shapes.length > MOST_LABELS)),
    ),
  );
}

// `shapes` has a list for each picture. Several pictures stand in two columns.
function picturesElement(numbers, shapes, key, room) {
  const each = numbers.length > 1 ? [room[0] / 2 - 2, room[1] / 1.5] : room;
  const elements = numbers.map((number, place) => pictureElement(pictures[number], shapes[place] ?? [], key, each));
  return html("figure", { class: "pictures" }, elements);
}

// The true box whose suspicion is the sample's.
const rankingBox = (sample) => detailsOf(sample).trueBoxes.find((box) => box.rank != null && box.suspicion === sample.badness);
const boxName = ({ number, category }) => `${number == null ? "box" : `object ${number + 1}`} (${category})`;

// With a `focus`, that box alone is marked as suspect. `said` has the predicted shapes.
function shapesOf(sample, focus, { predictedBoxes, points }) {
  const { trueBoxes } = detailsOf(sample), named = focus ?? rankingBox(sample);
  const isSuspect = (box) => (focus ? box === focus : box.rank < SUSPECT_SHARE * sample.entry.rankedBoxes);
  const trueShape = (box) => ({
    kind: isSuspect(box) ? "suspect" : box.ignored ? "ignored" : "true",
    outline: box.outline,
    label: box === named ? boxName(box) : box.category,
    isNamed: box === named,
    about: box.rank == null ? box.category : `${box.category}: suspicion ${figures(box.suspicion)}, #${box.rank + 1} of the boxes`,
  });
  const predictedShape = ({ category, outline, confidence }) =>
    ({ kind: "predicted", outline, label: confidence == null ? category : `${category} ${confidence}` });
  return [
    ...trueBoxes.filter((box) => !isSuspect(box)).map(trueShape),
    ...trueBoxes.filter(isSuspect).map(trueShape),
    ...predictedBoxes.map(predictedShape),
    ...points.map((outline) => ({ kind: "predicted", outline, label: "" })),
  ];
}

function tokenElements({ texts, losses, more }) {
  const heat = (loss) => (Number.isFinite(loss) ? 0.9 * (1 - Math.exp(-loss / 3)) : 1);
  const token = (text, place) =>
    html("span", { class: "token", style: `--heat: ${heat(losses[place]).toFixed(2)}`, title: `loss ${losses[place]}` }, text);
  return [...texts.map(token), more > 0 && html("small", {}, `… and ${counted(more, "more token")}`)];
}

function side(kind, title, ...content) {
  return html("section", { class: kind }, html("h4", {}, title), html("div", { class: "text" }, ...content));
}

// Long texts scroll together, so that their lines can be compared.
function sides(...columns) {
  const element = html("div", { class: "sides", "data-beside": "" }, ...columns);
  const follow = ({ target }) => {
    if (!target.matches(":hover, :focus")) return;
    for (const text of element.querySelectorAll(".text")) if (text !== target) text.scrollTop = target.scrollTop;
  };
  element.addEventListener("scroll", follow, { capture: true });
  return element;
}

// The answer to the card's own prompt comes first.
function scoredAnswers(answers, prompt) {
  const withPrompts = answers.some((answer) => answer.prompt !== prompt);
  const askedFirst = answers.toSorted((one, other) => (other.prompt === prompt) - (one.prompt === prompt));
  return askedFirst.map((answer) => html("div", {}, withPrompts && html("small", {}, answer.prompt), tokenElements(answer)));
}

// `which` is 0 for the truth and 1 for the prediction.
function diffElements(diff, which) {
  return diff.map((part) => {
    if (part.length === 1) return part[0];
    const text = part[which];
    return text !== "" && html(which ? "ins" : "del", { class: text.startsWith("\n") && "line-end" }, text);
  });
}

function textSides({ prompt, truths, rejected, prediction, diff, answers, earlier }) {
  const ofRole = (role) => answers.filter((answer) => answer.role === role);
  const scoredOr = (role, text) => (ofRole(role).length ? scoredAnswers(ofRole(role), prompt) : text);
  const answer = (title, said) => said.prediction != null && side("prediction", title, said.diff ? diffElements(said.diff, 1) : said.prediction || null);
  const predicted = earlier ? [answer("A", earlier), answer("B", { prediction, diff })] : answer("Prediction", { prediction, diff });
  if (rejected != null) {
    const pair = [side("chosen", "Chosen", scoredOr("chosen", truths[0])), side("rejected", "Rejected", scoredOr("rejected", rejected))];
    return sides(pair, predicted);
  }
  const truth = truths.length > 0 && side("truth", "Truth", diff ? diffElements(diff, 0) : truths.map((text) => html("div", {}, text)));
  const scored = answers.length > 0 && side("losses", "Loss of each token", scoredAnswers(answers, prompt));
  return sides(truth, predicted, scored);
}

function samplePictures(sample, focus) {
  const numbers = picturesOfRows[sample.row];
  if (!numbers) return null;
  const details = detailsOf(sample), { earlier } = details;
  const drawn = (said, title) => picturesElement(numbers, [shapesOf(sample, focus, said)], title, [300, 270]);
  if (earlier && [earlier, details].some((said) => said.predictedBoxes.length || said.points.length)) {
    return html("div", { class: "both" }, [["A", earlier], ["B", details]].map(([name, said]) =>
      html("section", {}, html("h4", {}, name), drawn(said, `${name}: ${sample.key}`))));
  }
  const element = drawn(details, sample.key);
  if (numbers.length < sample.imageCount) element.append(absent(`${numbers.length} of its ${sample.imageCount} images`));
  return element;
}

function whatIsLeftOut(sample) {
  if (!hasDetails(sample)) return absent("Only the samples above have their text and pictures in this page.");
  return sample.imageCount > 0 && !picturesOfRows[sample.row] && absent("The page had no room for its pictures.");
}

// Where no box has the suspicion of a sample with boxes, the model doubts what follows the last of them.
function rankingFact(sample, focus) {
  const { entry, badness } = sample, box = focus ?? rankingBox(sample);
  if (box) return fact(`${boxName(box)}: suspicion`, box.suspicion);
  if (detailsOf(sample).trueBoxes.some((box) => box.rank != null)) return fact("no single box, but perhaps a missing one: suspicion", badness);
  return entry.canJudge && !["loss", ...entry.scoreNames].includes(entry.rankedBy) && fact(entry.rankedBy, badness);
}

// With a `focus`, the card is about that true box.
function sampleCard(sample, focus) {
  const { entry, key, categories, group } = sample, details = detailsOf(sample);
  const tags = [...categories.slice(0, MOST_TAGS), categories.length > MOST_TAGS ? "…" : null, group].filter((tag) => tag != null);
  const before = details.earlier?.scores ?? {};
  return html("article", { class: "panel" },
    samplePictures(sample, focus),
    html("div", { class: "body" },
      html("header", {},
        html("span", { class: "rank" }, `#${whole((focus ?? sample).rank + 1)}`),
        html("h3", {}, isolated(key)),
        html("small", {}, isolated(entry.label), entry.task !== "" && [" · ", isolated(entry.task)]),
        sample.verdict !== "" && html("span", { class: `verdict ${sample.verdict}` }, sample.verdict),
        choiceBox(entry, key),
      ),
      html("p", { class: "facts" },
        rankingFact(sample, focus),
        fact("loss", sample.loss, before.loss),
        entry.scoreNames.map((name, place) => fact(name, sample.scores[place], before[name])),
        tags.map((tag) => html("bdi", { class: "tag" }, tag)),
      ),
      details.prompt !== "" && html("p", { class: "prompt", "data-beside": "" }, details.prompt),
      hasDetails(sample) && textSides(details),
      whatIsLeftOut(sample),
    ),
  );
}

// A sample as a training step saw it.
function spikeCard({ key, loss, tokens, card, pictures: numbers }) {
  const shapes = card?.shapes.map((own) => own.map(([label, outline]) => ({ kind: "true", outline, label })));
  return html("article", { class: "panel" },
    html("header", {}, html("h3", {}, isolated(key)), choiceBox({ setting: `data.train.${key.split("/")[0]}.exclude` }, key)),
    html("p", { class: "facts" }, fact("loss", loss), fact("tokens", tokens)),
    numbers?.length > 0 && picturesElement(numbers, shapes, key, [240, 170]),
    card && html("div", { class: "text", "data-beside": "" }, card.spans.map(([text, carriesLoss]) => (carriesLoss ? html("mark", {}, text) : text))),
  );
}
