// Makes elements and formats numbers. Children that are strings become text, never markup.

const PALETTE = ["#2f6fde", "#e8833a", "#2ca37a", "#b15fd1", "#d9b021", "#d6527c", "#3aaed0", "#8a8f98"];

function fill(element, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  children.flat().forEach((child) => element.append(child));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => html("p", { class: "note" }, text);
const scrolling = (child) => html("div", { class: "scroll" }, child);

function legend(pairs) {
  const entry = ([name, colour]) => html("span", {}, html("i", { style: `background:${colour}` }), name);
  return html("p", { class: "legend" }, pairs.map(entry));
}

function table(heads, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, { title: cell }, cell)));
  return html("table", {}, row("th", heads), rows.map((cells) => row("td", cells)));
}

const sum = (values) => values.reduce((a, b) => a + b, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const digits = (value, count = 3) => value.toLocaleString("en", { maximumSignificantDigits: count });
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (fraction) => `${digits(100 * fraction)}%`;
const duration = (micros) => (micros < 999.5 ? `${digits(micros)} µs` : `${digits(micros / 1e3)} ms`);

function bytes(count) {
  const unit = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${digits(count / 1024 ** unit)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

// About `count` round numbers from `low` to `high`.
function ticks(low, high, count) {
  const rough = (high - low) / count;
  const gap = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap || 0);
}
