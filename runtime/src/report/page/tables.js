// Each rank's time and memory, the costliest ops, and the confusion matrix.

function rankTable({ ranks }) {
  if (!ranks.length) return [note("This has not been measured.")];
  const parts = ["compute", "transfer", "waiting", "hidden", "loading"];
  const rows = ranks.flatMap(({ name, time, planned, resident }) =>
    Object.entries(planned).map(([device, [blobs, state]], index) => {
      const own = [
        ...parts.map((part) => (time ? duration(1e6 * time[part]) : "")),
        time ? bytes(time.bytes_sent) : "",
        resident ? bytes(resident) : "",
      ];
      return [index ? "" : name, ...own.map((cell) => (index ? "" : cell)), device, bytes(blobs), bytes(state)];
    }));
  return [
    scrolling(table(["", ...parts, "sent", "process memory", "device", "blobs", "state"], rows)),
    note("A mean step lasts compute + transfer + waiting. Hidden is the transfer that ran behind compute. " +
      "Blobs and state are the memory that the step's plan takes on the device."),
  ];
}

function costTable({ ranks }) {
  const [ops, runs] = [new Map(), new Set()];
  ranks.forEach(({ bars }, rank) => (bars ?? []).filter((bar) => !bar.message).forEach((bar) => {
    const key = `${bar.kind} ${bar.name}`;
    const op = ops.get(key) ?? ops.set(key, { ...bar, time: 0, runs: new Set() }).get(key);
    op.time += bar.end - bar.start;
    [op.runs, runs].forEach((set) => set.add(`${rank} ${bar.step}`));
  }));
  if (!runs.size) return [note("No step has been recorded.")];
  const all = [...ops.values()].sort((a, b) => b.time - a.time);
  const total = sum(all.map((op) => op.time));
  const row = (op) => [op.name, op.kind, duration(op.time / op.runs.size), `${((100 * op.time) / total).toFixed(1)}%`];
  return [table(["op", "part", "in a step", "share"], all.slice(0, 18).map(row))];
}

// A cell is [label, prediction, count].
function confusionMatrix({ confusion, setting }) {
  if (!confusion.length) return [note("No classifier has been measured on a validation set.")];
  const MAX_CLASSES = 30;
  const name = (index) => setting.classes[index] ?? String(index);
  const [mistakes, samples, counts] = [new Map(), new Map(), new Map()];
  const add = (map, key, count) => map.set(key, (map.get(key) ?? 0) + count);
  for (const [label, predicted, count] of confusion) {
    [label, predicted].forEach((index) => add(mistakes, index, label === predicted ? 0 : count));
    add(samples, label, count);
    add(counts, `${label} ${predicted}`, count);
  }
  const worst = [...mistakes.keys()].sort((a, b) => mistakes.get(b) - mistakes.get(a));
  const shown = worst.slice(0, MAX_CLASSES).sort((a, b) => a - b);
  const cell = (label, predicted) => {
    const count = counts.get(`${label} ${predicted}`);
    if (!count) return html("td", {});
    const share = count / samples.get(label);
    const colour = `rgb(${label === predicted ? "44 163 122" : "224 82 82"} / ${0.08 + 0.7 * Math.sqrt(share)})`;
    const title = `${percent(share)} of ${name(label)} was taken for ${name(predicted)}`;
    return html("td", { style: `background:${colour}`, title }, whole(count));
  };
  const head = (scope, index) => html("th", { scope, title: name(index) }, name(index));
  const some = worst.length > MAX_CLASSES ? ` These are the ${MAX_CLASSES} most confused of ${whole(worst.length)} classes.` : "";
  return [
    note(`Rows are labels, and columns are predictions.${some}`),
    scrolling(html("table", {},
      html("tr", {}, html("th", {}), shown.map((index) => head("col", index))),
      shown.map((label) => html("tr", {}, head("row", label), shown.map((index) => cell(label, index)))))),
  ];
}
