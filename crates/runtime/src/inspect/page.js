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
    row.onclick = () => choose(number);
    for (const from of byTime ? [] : commands[number].after.filter((it) => heights.has(it))) {
      const start = heights.get(from);
      const x = GUTTER - 4 - Math.min(GUTTER - 8, 9 * Math.log2(1 + (y - start) / ROW));
      const d = `M${GUTTER - 4} ${start}Q${x} ${start} ${x} ${start + ROW / 2}` +
        `V${y - ROW / 2}Q${x} ${y} ${GUTTER - 4} ${y}`;
      draw(graph, "path", { d, "data-numbers": `${from} ${number}` });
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

function sourceText({ name, place }) {
  const text = place && lines[place[0]]?.[place[1]];
  return [name, place?.join(":"), text && `    ${text}`].filter(Boolean).join("\n");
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

  const kernel = report.kernels[command.kernel] ?? { listings: [] };
  const columns = [
    ["Source", command.sources.map(sourceText).join("\n\n")],
    ["Loop nests", command.nests],
    ["Kernel IR", kernel.ir],
    ...kernel.listings.map((listing) => [`.${listing.extension}`, listing.text]),
  ];
  byId("code").replaceChildren();
  for (const [title, text] of columns.filter(([, text]) => text)) {
    const column = add(byId("code"), "div");
    const heading = add(column, "h3", title);
    heading.title = "Click to widen";
    heading.onclick = () => column.classList.toggle("wide");
    add(column, "pre", text);
  }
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
drawGraph();
choose(profiled ? commands.findIndex((command) => command.seconds === slowest) : 0);
