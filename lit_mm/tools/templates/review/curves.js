// The scores, the curves, the spikes on the training loss, and the samples of the step that is open.

const COLOURS = ["#3b74dd", "#e8890c", "#17a05d", "#a45bd6", "#14a3b8", "#d6538f", "#8a7a2e", "#7a8594"];
const TRAIN_LOSS = "train/loss", FIRST_CHARTS = 3, MOST_DOTS = 30, STEP_ROOM = 280;
const TROUBLES = /^val (looped|reached_max_new_tokens|unparsed)$/;
const MARGIN = { left: 40, right: 12, top: 10, bottom: 18 };
const isSpike = ({ usual }) => usual != null;

// `val/vqa/loss` and `val/ocr/loss` are the lines `vqa` and `ocr` of the chart `val loss`.
function chartsOf(curves) {
  const charts = new Map(), colours = new Map([["", COLOURS[0]]]);
  for (const { name, steps, values } of curves) {
    const parts = name.split("/"), line = parts.slice(1, -1).join("/");
    const title = parts.length > 1 ? `${parts[0]} ${parts.at(-1)}${line && parts[0] === "train" ? " by entry" : ""}` : name;
    if (!colours.has(line)) colours.set(line, COLOURS[1 + ((colours.size - 1) % (COLOURS.length - 1))]);
    if (!charts.has(title)) charts.set(title, { title, lines: [], spikes: name === TRAIN_LOSS ? spikes.filter(isSpike) : [], main: name === TRAIN_LOSS });
    const points = steps.map((step, place) => [step, Number(values[place])]);
    charts.get(title).lines.push({ name: line, colour: colours.get(line), points });
  }
  const order = ({ main, title }) => (main ? 0 : title === "val loss" ? 1 : title.startsWith("val ") ? 2 + TROUBLES.test(title) : 4);
  return [...charts.values()].sort((one, other) => order(one) - order(other));
}

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity), high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (low < high) return [low, high];
  return values.length ? [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)] : [0, 1];
}

function roundTicks([low, high], most, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const gap = Math.max(least, [1, 2, 5, 10].map((factor) => factor * power).find((gap) => (high - low) / gap <= most));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, place) => (first + place) * gap);
}

function drawChart(picture, chart) {
  const { width, height } = picture.getBoundingClientRect();
  if (!width) return;
  const spikePoints = chart.spikes.map(({ step, loss }) => [step, Number(loss)]);
  const points = [...chart.lines.flatMap((line) => line.points), ...spikePoints];
  const steps = extent([0, ...points.map(([step]) => step)]), values = extent(points.map(([, value]) => value).filter(Number.isFinite));
  const share = (value, [low, high]) => (value - low) / (high - low), bottom = height - MARGIN.bottom;
  const x = (step) => MARGIN.left + share(step, steps) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => (Number.isFinite(value) ? bottom - share(value, values) * (bottom - MARGIN.top) : MARGIN.top);
  const lineElements = ({ points, colour }) => {
    const finite = points.filter(([, value]) => Number.isFinite(value));
    const broken = points.filter(([, value]) => !Number.isFinite(value));
    return [
      finite.length > 1 && svg("path", { stroke: colour, d: `M${finite.map(([step, value]) => `${x(step)} ${y(value)}`).join("L")}` }),
      finite.length <= MOST_DOTS && finite.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour })),
      broken.map(([step]) => svg("line", { class: "broken", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom })),
    ].flat();
  };
  picture.replaceChildren(svg("g", {},
    roundTicks(values, 4).map((value) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 5, y: y(value), dy: ".35em", "text-anchor": "end" }, figures(value)),
    ]),
    roundTicks(steps, Math.max(2, width / 80), 1).map((step) => svg("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, whole(step))),
    chart.lines.map(lineElements),
    chart.spikes.map((spike) => svg("circle", { class: "spike", cx: x(spike.step), cy: y(Number(spike.loss)), r: 6 },
      svg("title", {}, `Spike at step ${whole(spike.step)}. Click to see its samples.`))),
  ));
  const nearest = ({ clientX, clientY }) => {
    const { left, top } = picture.getBoundingClientRect();
    const distance = ([step, value]) => Math.hypot(left + x(step) - clientX, top + y(value) - clientY);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  };
  picture.onpointermove = picture.onpointerdown = (event) => {
    const [step, value] = nearest(event);
    picture.parentNode.querySelector("small").textContent = `${figures(value)} at step ${whole(step)}`;
  };
  if (chart.title.startsWith("train ")) picture.onclick = (event) => showStep(nearest(event)[0]);
}

function chartElement(chart, place) {
  const picture = svg("svg", { role: "img", "aria-label": chart.title });
  new ResizeObserver(() => drawChart(picture, chart)).observe(picture);
  const key = ({ name, colour }) => html("span", {}, html("i", { style: `background: ${colour}` }), isolated(name || "all"));
  return html("figure", { class: chart.main ? "panel wide" : "panel", hidden: place >= FIRST_CHARTS },
    html("figcaption", {}, html("h2", {}, isolated(chart.title)), html("small")),
    picture,
    chart.lines.some((line) => line.name) && html("p", { class: "series" }, chart.lines.map(key)),
  );
}

let openStep = null, stepLines;

// Spikes come with their pictures. Any other step is looked up in the step log, which is unpacked when first needed.
async function loggedStep(wanted) {
  const spike = spikes.find(({ step }) => step === wanted);
  if (spike) return spike;
  const line = (await (stepLines ??= unpackedLines("steps"))).find((line) => line.startsWith(`[${wanted},`));
  if (!line) return null;
  const [, loss, more, named] = JSON.parse(line);
  return { loss, count: named.length + more, samples: named.map(([key, loss, tokens]) => ({ key, loss, tokens })) };
}

// Null closes the open step.
async function showStep(step) {
  const found = await loggedStep(step), { loss, usual, count = 0, samples = [] } = found ?? {};
  byId("spike").hidden = (openStep = step) == null;
  for (const button of byId("spikes").querySelectorAll("[data-step]")) button.setAttribute("aria-pressed", Number(button.dataset.step) === step);
  if (byId("step")) byId("step").value = step ?? "";
  if (step == null) return;
  const heading = found
    ? `Step ${whole(step)} had a loss of ${figures(loss)}${usual == null ? "" : `, where ${figures(usual)} was usual`}. Its samples, worst first:`
    : `This page does not have the samples of step ${whole(step)}.`;
  byId("spike").replaceChildren();
  filled(byId("spike"), {}, [
    html("header", {}, html("h2", {}, heading), html("button", { onclick: () => showStep(null) }, "Close")),
    samples.map(spikeCard),
    count > samples.length && absent(`The other ${whole(count - samples.length)} did not fit into this page.`),
    !samples.some((sample) => sample.card) && html("p", { class: "absent" }, "To see its pictures and texts, review the run with ", html("code", {}, `--step ${step}`), "."),
  ]);
  // On a narrow screen, the other charts stand between the curve and the step.
  const { top } = byId("spike").getBoundingClientRect();
  if (top > innerHeight - STEP_ROOM) scrollBy(0, top - innerHeight / 4);
}

function showScores() {
  const scored = entries.filter((entry) => entry.scores.length);
  const line = ({ label, scores }) => html("p", { class: "facts" }, html("h2", {}, isolated(label)), scores.map(([name, value]) => fact(name, value)));
  filled(byId("scores"), {}, scored.map(line)).hidden = !scored.length;
}

function showCurves() {
  const charts = chartsOf(curves.filter((curve) => curve.steps.length)).map(chartElement);
  const toggleCharts = ({ target }) => {
    for (const chart of charts.slice(FIRST_CHARTS)) chart.hidden = !chart.hidden;
    target.textContent = charts.at(-1).hidden ? `All ${charts.length} charts` : "Fewer charts";
  };
  const spikeButton = (spike) =>
    html("button", { class: isSpike(spike) && "spike", "data-step": spike.step, "aria-pressed": "false", onclick: () => showStep(spike.step === openStep ? null : spike.step) }, `step ${whole(spike.step)} · loss ${figures(spike.loss)}`);
  const stepInput = { id: "step", type: "number", min: 1, onchange: ({ target }) => showStep(target.value ? Number(target.value) : null) };
  filled(byId("curves"), {}, charts);
  filled(byId("spikes"), {}, [
    curves.some(({ name }) => name === TRAIN_LOSS) && html("label", {}, "Open step ", html("input", stepInput)),
    spikes.filter((spike) => !isSpike(spike)).map(spikeButton),
    spikes.some(isSpike) && html("b", {}, `${counted(spikes.filter(isSpike).length, "loss spike")}:`),
    spikes.filter(isSpike).map(spikeButton),
    charts.length > FIRST_CHARTS && html("button", { id: "all-curves", onclick: toggleCharts }, `All ${charts.length} charts`),
  ]);
}

showScores();
showCurves();
