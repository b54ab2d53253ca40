// Draws the report. Everything that came from a user's program is set as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const { report, lines } = JSON.parse(byId("data").textContent);
const commands = report.commands;
const profiled = commands.some((command) => command.seconds !== null);
const totalSeconds = commands.reduce((sum, command) => sum + (command.seconds ?? 0), 0);
const slowest = commands.reduce((most, command) => Math.max(most, command.seconds ?? 0), 0);
const users = commands.map(() => []);
commands.forEach((command, number) => command.after.forEach((from) => users[from].push(number)));

const ROW = 22;
const GUTTER = 90;
// A training step has so many long arcs that they show only for the chosen command.
const LONGEST_ARC = 24 * ROW;
const MULTIPLY_ADD = /\b(vfn?m(add|sub)|fmla|fma\b|FFMA|H?G?MMA|(wg)?mma\.|coopMultiplyAdd|OpCooperativeMatrixMulAdd)/;
// The columns that the reader has shown or hidden, by their titles.
const toggled = new Map();
let chosen = 0;

function add(parent, tag, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  return element;
}

function draw(parent, tag, attributes, text) {
  const element = parent.appendChild(document.createElementNS(byId("graph").namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text ?? "";
  return element;
}

function scaled(value, unit) {
  const prefixes = ["n", "µ", "m", "", "k", "M", "G", "T", "P"];
  const step = value > 0 ? Math.max(-3, Math.min(5, Math.floor(Math.log10(value) / 3))) : 0;
  return `${Number((value / 1000 ** step).toPrecision(3))} ${prefixes[step + 3]}${unit}`;
}

// One row for each command, with an arc to each command whose result it reads.
function drawGraph() {
  const wanted = byId("filter").value.toLowerCase();
  const matches = ({ label, sources }) =>
    (label + JSON.stringify(sources)).toLowerCase().includes(wanted);
  const shown = [...commands.keys()].filter((number) => matches(commands[number]));
  const byTime = byId("by-time").firstChild.checked;
  if (byTime) shown.sort((a, b) => commands[b].seconds - commands[a].seconds);
  const heights = new Map(shown.map((number, row) => [number, row * ROW + ROW / 2]));

  const graph = byId("graph");
  graph.replaceChildren();
  graph.setAttribute("width", 900);
  graph.setAttribute("height", shown.length * ROW);
  for (const [number, y] of heights) {
    const { kind, depth, label, seconds } = commands[number];
    const row = draw(graph, "g", { class: "row", role: "listitem", "data-numbers": number });
    const band = { x: GUTTER + 8, y: y - ROW / 2, height: ROW };
    draw(row, "rect", { ...band, width: "100%" });
    if (seconds) draw(row, "rect", { ...band, class: "time", width: (200 * seconds) / slowest });
    draw(row, "circle", { class: kind, cx: GUTTER, cy: y, r: 4 });
    draw(row, "text", { class: "faint", x: GUTTER + 12, y: y + 4 }, number);
    draw(row, "text", { x: GUTTER + 46 + 14 * depth, y: y + 4 }, label);
    draw(row, "title", {}, label);
    row.onclick = () => choose(number);
    for (const from of byTime ? [] : commands[number].after.filter((it) => heights.has(it))) {
      const start = heights.get(from);
      const x = GUTTER - 4 - Math.min(GUTTER - 8, 9 * Math.log2(1 + (y - start) / ROW));
      const d = `M${GUTTER - 4} ${start}Q${x} ${start} ${x} ${start + ROW / 2}` +
        `V${y - ROW / 2}Q${x} ${y} ${GUTTER - 4} ${y}`;
      draw(graph, "path", { d, class: y - start > LONGEST_ARC ? "long" : "", "data-numbers": `${from} ${number}` });
    }
  }
  highlight();
}

function highlight() {
  document.querySelectorAll("#graph .chosen").forEach((it) => it.classList.remove("chosen"));
  const related = document.querySelectorAll(`#graph [data-numbers~="${chosen}"]`);
  related.forEach((it) => it.classList.add("chosen"));
}

// Speed against arithmetic for each byte, under the peak and the best bandwidth that was seen.
function drawRoofline(parent) {
  const timed = commands.filter((it) => it.seconds > 0 && it.flops > 0 && it.bytes > 0);
  if (!timed.length) return;
  const rate = (command, amount) => (command[amount] * command.calls) / command.seconds;
  const best = (amount) => timed.reduce((most, it) => Math.max(most, rate(it, amount)), 0);
  const peak = report.peak_flops ?? best("flops");
  const bandwidth = best("bytes");
  const clamp = (share) => Math.max(0, Math.min(1, share));
  const x = (intensity) => 10 + 320 * clamp((Math.log10(intensity) + 2) / 5);
  const y = (flops) => 20 + 150 * clamp(Math.log10(peak / flops) / 4);

  const plot = draw(parent, "svg", { id: "roofline", width: 340, height: 205 });
  const roof = `M${x(0.01)} ${y(bandwidth * 0.01)}L${x(peak / bandwidth)} ${y(peak)}H330`;
  draw(plot, "path", { d: "M10 10V170H330" });
  draw(plot, "path", { class: "roof", d: roof });
  const caption = `${scaled(peak, "FLOP/s")}, ${scaled(bandwidth, "B/s")}`;
  draw(plot, "text", { class: "faint", x: 330, y: 12, "text-anchor": "end" }, caption);
  for (const tick of [0.1, 1, 10, 100]) {
    draw(plot, "text", { class: "faint", x: x(tick), y: 184, "text-anchor": "middle" }, tick);
  }
  draw(plot, "text", { class: "faint", x: 170, y: 200, "text-anchor": "middle" }, "FLOP per byte");
  for (const command of timed) {
    const isChosen = command === commands[chosen];
    const place = { cx: x(command.flops / command.bytes), cy: y(rate(command, "flops")) };
    const dot = draw(plot, "circle", { ...place, r: isChosen ? 6 : 3, class: isChosen ? "chosen" : "" });
    draw(dot, "title", {}, command.label);
    dot.onclick = () => choose(commands.indexOf(command));
  }
}

function describe(parent, command) {
  add(parent, "h2", command.label);
  const work = `${scaled(command.flops, "FLOP")}, ${scaled(command.bytes, "B")}`;
  if (command.kind === "library") add(parent, "p", `Library call: ${work}`);
  if (command.kind === "kernel") {
    add(parent, "p", `Generated kernel ${command.kernel} in ${command.groups} groups: ${work}`);
  }
  if (command.seconds > 0) {
    const each = command.seconds / command.calls;
    const share = ((100 * command.seconds) / totalSeconds).toFixed(1);
    const rates = `${scaled(command.flops / each, "FLOP/s")}, ${scaled(command.bytes / each, "B/s")}`;
    add(parent, "p", `${scaled(each, "s")} a call, ${share}% of the run: ${rates}`);
  }
  command.reasons.forEach((reason) => add(parent, "p", reason));
  for (const [title, numbers] of [["Reads from", command.after], ["Feeds", users[chosen]]]) {
    const line = numbers.length ? add(parent, "p", title) : null;
    numbers.forEach((number) => (add(line, "a", number).onclick = () => choose(number)));
  }
}

// Each line of the user's program, with the ops that came from it.
function sourceText(sources) {
  const groups = new Map();
  for (const source of sources) {
    const key = JSON.stringify(source.place);
    groups.set(key, [...(groups.get(key) ?? []), source]);
  }
  const paragraph = (group) => {
    const [file, line] = group[0].place ?? [];
    const place = file && `${file.replace(/.*[/\\](site|dist)-packages[/\\]/, "")}:${line}`;
    const names = group.filter(({ name }) => name).map(({ name }) => `  # ${name}`);
    return [place, lines[file]?.[line], ...names].filter(Boolean).join("\n");
  };
  return [...groups.values()].map(paragraph).join("\n\n");
}

function showCode() {
  const command = commands[chosen];
  const { ir, listings } = report.kernels[command.kernel] ?? { listings: [] };
  const target = listings.find((it) => it.extension === "wgsl") ?? listings.at(-1);
  const columns = [
    ["Source", sourceText(command.sources), true],
    ["Loop nests", command.nests, !ir],
    ["Kernel IR", ir, true],
    ...listings.map((listing) => [`.${listing.extension}`, listing.text, listing === target]),
  ];
  byId("columns").replaceChildren();
  byId("code").replaceChildren();
  const places = [];
  for (const [title, text, usually] of columns.filter(([, text]) => text)) {
    const label = add(byId("columns"), "label", title);
    const box = Object.assign(document.createElement("input"), { type: "checkbox" });
    label.prepend(box);
    box.checked = toggled.get(title) ?? usually;
    box.onchange = () => toggled.set(title, box.checked) && showCode();
    if (!box.checked) continue;
    const column = add(byId("code"), "div");
    add(column, "h3", title);
    const listing = add(column, "pre", text);
    if (title === "Source") listing.className = "prose";
    const found = title === "Source" ? null : MULTIPLY_ADD.exec(text);
    if (found) places.push([listing, found.index, found[0].length]);
  }
  // Code opens at its first multiply-add.
  for (const [listing, start, length] of places) {
    const range = new Range();
    range.setStart(listing.firstChild, start);
    range.setEnd(listing.firstChild, start + length);
    const mark = document.createElement("mark");
    range.surroundContents(mark);
    listing.scrollTop = mark.offsetTop - listing.offsetTop - listing.clientHeight / 3;
  }
}

function choose(number) {
  const command = commands[number];
  if (!command) return;
  chosen = number;
  highlight();
  const row = document.querySelector("#graph .row.chosen")?.getBoundingClientRect();
  const list = byId("graph").parentNode;
  const view = list.getBoundingClientRect();
  if (row && (row.top < view.top || row.bottom > view.bottom)) {
    list.scrollTop += row.top - view.top - view.height / 2;
  }
  byId("about").replaceChildren();
  describe(add(byId("about"), "div"), command);
  drawRoofline(byId("about"));
  showCode();
}

document.title = byId("name").textContent = report.name;
byId("facts").textContent = [
  report.device,
  `${commands.length} commands`,
  `${report.kernels.length} kernels`,
  `${scaled(report.arena_bytes, "B")} of working memory`,
  ...(profiled ? [`${scaled(totalSeconds, "s")} a run`] : []),
].join(" · ");
byId("by-time").hidden = !profiled;
byId("filter").oninput = byId("by-time").onchange = drawGraph;
document.onkeydown = (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const shown = [...document.querySelectorAll("#graph .row")].map((row) => +row.dataset.numbers);
  if (!step) return;
  event.preventDefault();
  choose(shown[shown.indexOf(chosen) + step]);
};
drawGraph();
choose(profiled ? commands.findIndex((command) => command.seconds === slowest) : 0);
