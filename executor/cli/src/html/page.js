// Fills the page from its data, which `data.rs` writes.

const data = JSON.parse(byId("data").textContent);
const { instructions, results, lanes } = data;
const kernels = data.kernels.map(([instruction, result, lane, microBatch, start, duration]) => (
  { instruction: instructions[instruction], result: results[result], lane, microBatch, start, end: start + duration }
));
const toBlock = ([instruction, result, offset, size, start, end]) => (
  { instruction: instructions[instruction], result: results[result], offset, size, start, end }
);

const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const line = (...parts) => element("div", {}, ...parts);
const faint = (text) => element("span", { className: "faint" }, text);

function bytesText(bytes) {
  const [size, unit] = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]].find(([size]) => bytes >= size) ?? [];
  return size ? `${Number((bytes / size).toFixed(bytes < 10 * size ? 2 : 1))} ${unit}` : `${bytes} B`;
}

const isCut = kernels.length < data.calls;
const view = new View(Math.max(isCut ? kernels.at(-1).end : data.duration, 1));
const busy = sum(instructions, (instruction) => instruction.time);
const isStaged = data.stages > 1;
const hasMicroBatches = kernels.some((kernel) => kernel.microBatch > 0);
const hasDevice = lanes.some(({ place }) => place !== "cpu");

// The costliest operations each have a colour, and the rest share grey.
const COLORS = ["#3f74c8", "#d97a1f", "#23957d", "#9361c9", "#cf5582", "#7b9427", "#2b93b8", "#9c6b4b"];
const GREY = "#7f8998";
const byOperation = new Map();
instructions.forEach(({ operation, time }) => byOperation.set(operation, (byOperation.get(operation) ?? 0) + time));
const operations = [...byOperation].sort((a, b) => b[1] - a[1]);
const colors = new Map(operations.map(([operation], rank) => [operation, COLORS[rank] ?? GREY]));
const colorOf = (instruction) => colors.get(instruction.operation);
const swatch = (color) => element("span", { className: "swatch", style: `background: ${color}` });

const nameOf = ({ nodes, operation }) => nodes[0]?.[0] ?? `an unnamed ${operation}`;
const nodeText = ([name, operator]) => (operator ? `${name} (${operator})` : name);

function laneName({ stage, place, lane }) {
  const own = place === "cpu" ? `${hasDevice ? "host " : ""}lane ${lane}` : `stream ${lane}`;
  return isStaged ? `stage ${stage}, ${own}` : own;
}

/** A name without the path that it shares with another. */
function shortened(name, other) {
  const [parts, others] = [name.split("/"), other.split("/")];
  const shared = parts.findIndex((part, index) => part !== others[index] || index >= others.length - 1);
  return shared > 0 && parts.slice(0, shared).join("") ? `…/${parts.slice(shared).join("/")}` : name;
}

/** An instruction's source node, and up to `most` of those that were fused with it. */
function nodeLines(instruction, most = Infinity) {
  const [first, ...others] = instruction.nodes;
  const fused = others.map(([name, operator]) => nodeText([shortened(name, first[0]), operator]));
  const rest = fused.length > most ? `, and ${fused.length - most} more` : "";
  const second = fused.length && line(faint(`fused with ${fused.slice(0, most).join(", ")}${rest}`));
  return [line(element("b", {}, first ? nodeText(first) : nameOf(instruction))), second];
}

function showSummary() {
  document.title = `${data.model} – Oarlock`;
  byId("model").append(data.model);
  const stages = isStaged && count(data.stages, "stage");
  const segments = data.segments > data.stages && count(data.segments, "segment");
  const parts = [data.inputs.join(", "), [...new Set(lanes.map(({ place }) => place))].join(" and "), stages, segments];
  byId("inputs").append(parts.filter((part) => part).join(" · "));

  const [size, bound] = ["size", "lowerBound"].map((key) => sum(data.arenas, (arena) => arena[key]));
  const excess = size > bound ? `${percent(size - bound, bound)} over` : "at";
  const figures = [
    ["One run", timeText(data.duration), `${count(data.calls, "kernel")}; fastest of ${count(data.runs, "warm run")}`],
    ["Weights", bytesText(data.weightBytes), "as they are packed"],
    [data.arenas.length > 1 ? "Arenas" : "Arena", bytesText(size), `${excess} the lower bound`],
    ["Outside the arena", bytesText(data.pooledBytes), segments ? "results, and values between segments" : "results"],
  ];
  for (const [title, figure, remark] of figures) {
    const parts = [element("p", {}, title), element("b", {}, figure), element("p", {}, remark)];
    byId("figures").append(element("div", { className: "figure" }, ...parts));
  }

  const rest = operations.slice(COLORS.length);
  const shares = operations.slice(0, COLORS.length);
  if (rest.length) shares.push([count(rest.length, "other"), sum(rest, ([, time]) => time)]);
  byId("legend").append(faint("Time in kernels:"));
  for (const [name, time] of shares) {
    const color = colors.get(name) ?? GREY;
    byId("shares").append(element("div", { title: name, style: `flex: ${time / busy}; background: ${color}` }));
    byId("legend").append(line(swatch(color), `${name} `, faint(percent(time, busy))));
  }
}

/** Each wait, from when its lane fell idle until what it waited for had ended. It is empty if that came first. */
function findWaits() {
  const idle = lanes.map(() => 0);
  const idleSince = kernels.map(({ lane, end }) => idle.splice(lane, 1, end)[0]);
  return data.waits.map(([waiter, awaited]) => (
    { waiter: kernels[waiter], awaited: kernels[awaited], start: idleSince[waiter], end: kernels[awaited].end }
  ));
}

function showTimeline() {
  const [row, gap] = lanes.length > 8 ? [24, 7] : [38, 12];
  const [waits, top, height] = [findWaits(), (lane) => lane * row + gap / 2, row - gap];
  const awaitedText = ({ awaited }) => `${nameOf(awaited.instruction)} on ${laneName(lanes[awaited.lane])}`;
  const waitsOf = Map.groupBy(waits, (wait) => wait.waiter);
  // Where several waits end one pause, the longest is drawn last, and so is the one that hovering finds.
  const pauses = waits.filter(({ start, end }) => end > start).sort((a, b) => a.end - b.end).map((wait) => {
    const { waiter, start, end } = wait;
    const describe = () => [
      line(element("b", {}, `A wait of ${timeText(end - start)}`)),
      line(`${nameOf(waiter.instruction)} waits for ${awaitedText(wait)}`),
    ];
    const look = { top: top(waiter.lane), height, color: GREY, pale: true, label: "waits" };
    return { start, end, ...look, subject: waiter.instruction, describe };
  });
  const boxes = kernels.map((kernel) => {
    const { instruction, result, lane, microBatch, start, end } = kernel;
    const where = `${laneName(lanes[lane])}${hasMicroBatches ? `, micro-batch ${microBatch}` : ""}`;
    const describe = () => [
      ...nodeLines(instruction, 6),
      line(swatch(colorOf(instruction)), `${instruction.operation} → ${result}`),
      line(`${timeText(end - start)} on ${where}`),
      ...(waitsOf.get(kernel) ?? []).map((wait) => line(faint(`after ${awaitedText(wait)}`))),
    ];
    const look = { top: top(lane), height, color: colorOf(instruction), label: instruction.operation };
    return { start, end, ...look, subject: instruction, describe };
  });
  const decorate = (chart) => {
    const shown = waits.filter(({ waiter, end }) => chart.x(waiter.start) >= GUTTER && chart.x(end) <= chart.width);
    const color = themed("text");
    chart.pen.globalAlpha = clamp(40 / shown.length, 0.1, 0.6);
    chart.pen.fillStyle = color;
    for (const { waiter, awaited } of shown) {
      const [x, y] = [chart.x(waiter.start), top(waiter.lane) + height / 2];
      chart.line(chart.x(awaited.end), top(awaited.lane) + height / 2, x, y, color);
      chart.pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    }
  };
  const labels = lanes.map((lane, index) => [top(index) + height / 2, laneName(lane)]);
  const chart = { title: "Kernels by lane", height: lanes.length * row, boxes: pauses.concat(boxes), labels, decorate };
  byId("timeline").append(new Chart(view, chart).root);

  const notes = [
    waits.length && "A line joins each kernel to what it waits for, and pale grey is the time that its lane is held up.",
    hasDevice && "On a device each kernel is timed alone, so streams that could overlap are shown taking turns.",
    lanes.some(({ place }) => place === "sim") && "The simulated device's times say nothing about a real one.",
    data.segments > data.stages && "Segments use the arena in turn. Each trip of a loop is shown, and only branches taken.",
    isCut && `The charts stop after ${count(kernels.length, "kernel")}; the figures and tables count them all.`,
  ];
  byId("notes").append(notes.filter((note) => note).join(" "));
}

function arenaName({ stage, place }) {
  return `${isStaged ? ` of stage ${stage}` : ""}${hasDevice ? ` on ${place}` : ""}`;
}

function showArena(arena) {
  const { size, lowerBound, fullest } = arena;
  const [height, margin] = [data.arenas.length > 1 ? 180 : 270, 20];
  const y = (bytes) => height - (bytes / size) * (height - margin);
  const boxes = arena.blocks.map(toBlock).map(({ instruction, result, offset, size, start, end }) => {
    const describe = () => [
      ...nodeLines(instruction, 6),
      line(swatch(colorOf(instruction)), `${instruction.operation} → ${result ?? "scratch space"}`),
      line(`${bytesText(size)} at offset ${offset.toLocaleString("en")}, in use for ${timeText(end - start)}`),
    ];
    const place = { start, end, top: y(offset + size), height: y(offset) - y(offset + size) };
    const look = { color: colorOf(instruction), pale: result === undefined, label: result ?? "scratch" };
    return { ...place, ...look, subject: instruction, describe };
  });
  const decorate = (chart) => {
    const [text, mark, x] = [themed("text"), themed("mark"), chart.x(fullest.time)];
    chart.line(GUTTER, y(size), chart.width, y(size), text);
    chart.line(GUTTER, y(lowerBound), chart.width, y(lowerBound), mark, [6, 4]);
    chart.line(x, 2, x, height, text, [2, 3]);
    // The marks' labels keep to the side on which the fullest moment's is not.
    const isLeft = x < (GUTTER + chart.width) / 2;
    const [edge, align] = isLeft ? [chart.width - 4, "right"] : [GUTTER + 4, "left"];
    chart.note(`fullest: ${bytesText(fullest.bytes)} in use`, x + (isLeft ? 5 : -5), 9, text, isLeft ? "left" : "right");
    const peak = `peak ${bytesText(size)}`;
    const isClose = y(lowerBound) - y(size) < 18;
    const shift = isClose ? (chart.pen.measureText(peak).width + 16) * (isLeft ? -1 : 1) : 0;
    chart.note(peak, edge, 9, text, align);
    chart.note(`lower bound ${bytesText(lowerBound)}`, edge + shift, isClose ? 9 : y(lowerBound) - 9, mark, align);
  };
  const step = 2 ** Math.max(Math.ceil(Math.log2(size / 6)), 0);
  const labels = Array.from({ length: Math.floor(size / step) + 1 }, (_, tick) => [y(tick * step), bytesText(tick * step)]);
  const name = `Arena${arenaName(arena)}`;
  const title = `${name}: peak ${bytesText(size)}, lower bound ${bytesText(lowerBound)}`;
  const remark = "Each box is a result at its offset, from its kernel to its last reader. Pale ones are scratch space.";
  byId("arenas").append(heading(name, remark), new Chart(view, { title, height, boxes, labels, decorate }).root);
}

function heading(title, remark) {
  return element("div", { className: "heading" }, element("h2", {}, title), element("p", {}, remark));
}

/** Each column has a title, a class, and a function that gives an item's cell. A click on a row calls `choose`. */
function fillTable(table, columns, items, choose) {
  const row = (item) => {
    const cells = columns.map(([, className, cell]) => element("td", { className }, ...[cell(item)].flat()));
    const onkeydown = (event) => event.key === "Enter" && choose(item);
    return element("tr", { tabIndex: 0, onclick: () => choose(item), onkeydown }, ...cells);
  };
  const titles = element("tr", {}, ...columns.map(([title, className]) => element("th", { className }, title)));
  table.replaceChildren(element("thead", {}, titles), element("tbody", {}, ...items.map(row)));
  return table;
}

function bar(instruction, fraction) {
  const filled = element("div", { style: `width: ${100 * fraction}%; background: ${colorOf(instruction)}` });
  return element("div", { className: "bar" }, filled);
}

/** Makes an instruction stand out in the charts, and zooms to its work. */
function reveal(instruction, own = kernels.filter((kernel) => kernel.instruction === instruction)) {
  const [start, end] = own.length ? [own[0].start, own.at(-1).end] : [0, view.duration];
  view.isChosen = (other) => other === instruction;
  view.show(start - 2 * (end - start), 5 * (end - start));
  byId("timeline").scrollIntoView({ block: "nearest" });
}

function showCostliest() {
  const PAGE = 15;
  const sorted = instructions.toSorted((a, b) => b.time - a.time);
  const rate = (amount, time) => (amount / (time || 1)).toFixed(1);
  const columns = [
    ["Time", "number", ({ time }) => timeText(time)],
    ["Share", "number", ({ time }) => percent(time, busy)],
    ["", "", (instruction) => bar(instruction, instruction.time / sorted[0].time)],
    ["Operation", "", ({ operation }) => operation],
    ["Source nodes", "nodes", (instruction) => nodeLines(instruction)],
    ["Result", "", ({ result }) => result],
    isStaged && ["Stage", "number", ({ stage }) => `${stage}`],
    data.calls > instructions.length && ["Kernels", "number", ({ calls }) => calls.toLocaleString("en")],
    ["GFLOP/s", "number", ({ operations, time }) => rate(operations, time)],
    ["GB/s", "number", ({ bytes, time }) => rate(bytes, time)],
  ].filter((column) => column);
  let [matches, shown] = [sorted, PAGE];
  const fill = () => {
    fillTable(byId("costliest"), columns, matches.slice(0, shown), reveal);
    byId("more").hidden = matches.length <= shown;
    byId("more").textContent = `Show more of the ${count(matches.length, "instruction")}`;
  };
  byId("more").onclick = () => {
    shown += 100;
    fill();
  };
  byId("filter").oninput = () => {
    const wanted = byId("filter").value.toLowerCase();
    const has = (text) => text.toLowerCase().includes(wanted);
    [matches, shown] = [sorted.filter(({ operation, nodes }) => has(operation) || nodes.map(nodeText).some(has)), PAGE];
    const chosen = new Set(matches);
    view.isChosen = (instruction) => chosen.has(instruction);
    view.draw();
    fill();
  };
  fill();
}

function showFullest(arena) {
  const { time, bytes, blocks } = arena.fullest;
  const largest = blocks.slice(0, 10).map(toBlock);
  const columns = [
    ["Size", "number", ({ size }) => bytesText(size)],
    ["Share", "number", ({ size }) => percent(size, bytes)],
    ["", "", ({ instruction, size }) => bar(instruction, size / largest[0].size)],
    ["Operation", "", ({ instruction }) => instruction.operation],
    ["Source nodes", "nodes", ({ instruction }) => nodeLines(instruction, 3)],
    ["Holds", "", ({ result }) => result ?? "scratch space"],
  ];
  const rest = blocks.length > largest.length ? ` These are the largest ${largest.length}.` : "";
  const remark = `${bytesText(bytes)} in ${count(blocks.length, "block")}, ${timeText(time)} into the run.${rest}`;
  const table = fillTable(element("table"), columns, largest, (block) => reveal(block.instruction, [block]));
  byId("fullest").append(heading(`What fills the arena${arenaName(arena)}`, remark), table);
  byId("fullest").hidden = false;
}

showSummary();
showTimeline();
data.arenas.forEach(showArena);
if (!data.arenas.length) byId("arenas").append(heading("Arena", "This run keeps nothing in an arena."));
showCostliest();
data.arenas.forEach(showFullest);

byId("earlier").onclick = () => view.pan(-0.4);
byId("later").onclick = () => view.pan(0.4);
byId("zoom-in").onclick = () => view.zoom(0.5);
byId("zoom-out").onclick = () => view.zoom(2);
byId("whole").onclick = () => {
  view.show(0, view.duration);
  byId("filter").oninput();
};
view.charts.forEach((chart) => (chart.root.ondblclick = byId("whole").onclick));
matchMedia("(prefers-color-scheme: dark)").onchange = () => view.draw();
new ResizeObserver(() => view.draw()).observe(byId("timeline"));
view.draw();
