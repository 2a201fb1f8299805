// The network from top to bottom, with each op one row below the last that it reads from.

function networkPicture({ setting: { network } }) {
  const [boxWidth, boxHeight, across, down] = [118, 30, 128, 44];
  const [placed, rows] = [new Map(), []];
  for (const op of network.ops) {
    const from = op.from.map((id) => placed.get(id));
    const node = { ...op, from, row: 1 + Math.max(-1, most(from.map((other) => other.row))) };
    placed.set(op.id, node);
    (rows[node.row] ??= []).push(node);
  }
  const width = across * Math.max(1, most(rows.map((row) => row.length))) + 120;
  rows.forEach((row) => row.forEach((node, index) => {
    [node.x, node.y] = [width / 2 + across * (index - (row.length - 1) / 2), down * node.row + 2];
  }));

  const nodes = [...placed.values()];
  const places = [...new Set(nodes.map((node) => node.place))];
  const colour = (place) => PALETTE[places.indexOf(place) % PALETTE.length];
  const edge = (from, to) => {
    // An edge that skips rows bows out, to pass the boxes between.
    const bow = to.row - from.row > 1 ? (from.x + to.x < width ? -110 : 110) : 0;
    const [start, middle] = [from.y + boxHeight, (from.y + boxHeight + to.y) / 2];
    const [early, late] = bow ? [start + 10, to.y - 10] : [middle, middle];
    const d = `M${from.x},${start} C${from.x + bow},${early} ${to.x + bow},${late} ${to.x},${to.y}`;
    return svg("path", { d, fill: "none", stroke: "var(--faint)" });
  };
  const short = (text) => (text.length > 19 ? `…${text.slice(-18)}` : text);
  const box = ({ x, y, name, op, output, place }) => {
    const frame = { x: x - boxWidth / 2, y, width: boxWidth, height: boxHeight, rx: 4 };
    return svg("g", {},
      svg("title", {}, `${name}: ${op} gives ${output} on ${place}`),
      svg("rect", { ...frame, fill: "var(--card)" }),
      svg("rect", { ...frame, fill: colour(place), "fill-opacity": 0.2, stroke: colour(place) }),
      svg("text", { x, y: y + 12, "text-anchor": "middle" }, short(name)),
      svg("text", { x, y: y + 25, "text-anchor": "middle", opacity: 0.65 }, short(op)));
  };
  const edges = nodes.flatMap((to) => to.from.map((from) => edge(from, to)));
  return [
    legend(places.map((place) => [place, colour(place)])),
    ...(network.count > nodes.length ? [note(`These are the first ${whole(nodes.length)} of ${whole(network.count)} ops.`)] : []),
    scrolling(svg("svg", { width, height: down * rows.length, role: "img" }, edges, nodes.map(box))),
  ];
}
