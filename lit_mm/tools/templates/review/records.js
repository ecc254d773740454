// What page.py and page_data.py wrote into the page.

const { entries, excluded, curves, spikes, rows, picturesOfRows, identity } = JSON.parse(byId("data").textContent);
const pictures = JSON.parse(byId("pictures").textContent);

async function unpackedLines(id) {
  const characters = atob(byId(id).textContent), bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  return text.split("\n").slice(0, -1);
}

const detailLines = await unpackedLines("details");
const isComparison = byId("differences") != null;
const NO_DETAILS = { prompt: "", truths: [], trueBoxes: [], predictedBoxes: [], points: [], answers: [] };

for (const entry of entries) entry.samples = [];
const samples = rows.map(([entryNumber, key, badness, loss, scores, categories, group, imageCount, verdict], row) => {
  const entry = entries[entryNumber], rank = entry.samples.length;
  const sample = { entry, rank, key, badness, loss, scores, categories, group, imageCount, verdict, row };
  entry.samples.push(sample);
  return sample;
});

const hasDetails = (sample) => sample.row < detailLines.length;

function detailsOf(sample) {
  return (sample.details ??= { ...NO_DETAILS, ...JSON.parse(detailLines[sample.row] ?? "{}") });
}
