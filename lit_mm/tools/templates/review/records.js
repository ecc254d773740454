// What page.py and page_data.py wrote into the page.

const { entries, excluded, curves, spikes, rows, picturesOfRows, identity } = JSON.parse(byId("data").textContent);
const pictures = JSON.parse(byId("pictures").textContent);

async function unpacked(base64) {
  const characters = atob(base64), bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
}

const detailLines = (await unpacked(byId("details").textContent)).split("\n").slice(0, -1);
const NO_DETAILS = { prompt: "", truths: [], trueBoxes: [], predictedBoxes: [], points: [], answers: [] };

for (const entry of entries) entry.samples = [];
const samples = rows.map(([entryNumber, key, badness, loss, scores, categories, group, imageCount], row) => {
  const entry = entries[entryNumber], rank = entry.samples.length;
  const sample = { entry, rank, key, badness, loss, scores, categories, group, imageCount, row };
  entry.samples.push(sample);
  return sample;
});

const hasDetails = (sample) => sample.row < detailLines.length;

function detailsOf(sample) {
  return (sample.details ??= { ...NO_DETAILS, ...JSON.parse(detailLines[sample.row] ?? "{}") });
}
