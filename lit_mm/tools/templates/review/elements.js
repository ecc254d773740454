// Elements are made here alone, and take users' text only as text nodes.

// Control characters, those that reorder text, and lone surrogates. They are shown by number, as they would otherwise
// be invisible or would rearrange what stands around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

function visible(text) {
  return text.replace(UNSEEN, (found) => `⟨U+${found.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);
}

// An attribute that starts with `on` is a listener. Attributes and children that are null or false are left out.
function filled(element, attributes, children) {
  const given = (value) => value != null && value !== false;
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (given(value)) element.setAttribute(name, value);
  }
  for (const child of children.flat(2).filter(given)) element.append(child instanceof Node ? child : visible(`${child}`));
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const isolated = (text) => html("bdi", {}, text);
const byId = (id) => document.getElementById(id);

function figures(value) {
  const number = Number(value);
  if (number !== 0 && Math.abs(number) < 0.001) return number.toExponential(1);
  return `${Math.abs(number) >= 1000 ? Math.round(number) : Number(number.toPrecision(3))}`;
}

const whole = (number) => number.toLocaleString("en");
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
