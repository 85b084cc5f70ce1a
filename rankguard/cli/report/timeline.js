"use strict";
// Draws plot.py's data on one axis of time. Text goes in as text nodes only.

const plot = JSON.parse(document.getElementById("plot").textContent);
const svg = document.querySelector("#timeline svg");
const tip = document.getElementById("tip");
const reset = document.getElementById("reset");

const LANES = 16; // at most
const CHART_HEIGHT = 76;
const NEAR = 8; // pixels from the pointer to what it picks
const MANY_INCIDENTS = 60;
const SHORTEST_VIEW = 0.02; // seconds
const TICKS = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
  10800, 21600, 43200, 86400, 172800, 604800, 2592000];
const CLOCK_FORMS = [[0.1, "hh:mm:ss.sss"], [1, "hh:mm:ss.s"], [60, "hh:mm:ss"], [Infinity, "hh:mm"]]; // by grain
const LOWEST_LAYERS = ["between", "training", "uncertain", "starting", "ending", "paused", "redone", "unnoticed"];
const TIME = 0, STEP = 1, STEP_SECONDS = 2, LOSS = 3; // in a row of plot.progress
const length = Math.max(plot.spans.at(-1)?.[1] ?? 0, SHORTEST_VIEW);
const whole = { from: 0, to: length, first: 0, end: plot.ranks };

let view = whole;
let left = 0, right = 0, bottom = 0; // of the drawing
let targets = []; // what the pointer can rest on: {x, y, incident} or {x, y, text}
let pointer = null;
let dragFrom = null;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const xOf = (time) => left + ((time - view.from) / (view.to - view.from)) * (right - left);
const timeAt = (x) => view.from + ((clamp(x, left, right) - left) / (right - left)) * (view.to - view.from);
const inView = (from, to = from) => to >= view.from && from <= view.to;
const grouped = (number) => number.toLocaleString("en");

function short(number) {
  const size = Math.abs(number);
  return size && (size < 1e-3 || size >= 1e6) ? number.toExponential(1) : String(+number.toPrecision(size < 1000 ? 4 : 6));
}

const shortSeconds = (seconds) => (seconds && seconds < 1 ? `${short(seconds * 1000)} ms` : `${short(seconds)} s`);

function clock(time, grain, withDay) {
  const date = new Date(Math.round((plot.clock + time) * 1000));
  const day = date.toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
  if (grain >= 86400) return day;
  const [, form] = CLOCK_FORMS.find(([below]) => grain < below);
  const hours = date.toISOString().split("T")[1].slice(0, form.length);
  return withDay ? `${day}, ${hours}` : hours;
}

/** The first index whose row's `column` is at least `value`. */
function search(rows, value, column = 0) {
  let low = 0;
  let high = rows.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (rows[middle][column] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function add(tag, attributes, text = "") {
  const element = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return svg.appendChild(element);
}

const label = (y, text, style = "") => add("text", { x: left - 10, y: y + 4, "text-anchor": "end", class: style }, text);

/** One path for each class. What is briefer than `thinnest` pixels is widened to that, and drawn over the training. */
function drawSpans(spans, y, height, thinnest, style = "") {
  const paths = new Map(LOWEST_LAYERS.map((use) => [use, ""]));
  for (const [from, to, use] of spans) {
    if (!inView(from, to)) continue;
    const x = clamp(Math.round(xOf(from)), left, right - thinnest);
    const width = Math.max(thinnest, Math.min(Math.round(xOf(to)), right) - x);
    if (width) paths.set(use, `${paths.get(use) ?? ""}M${x} ${y}h${width}v${height}h${-width}z`);
  }
  for (const [use, d] of paths) if (d) add("path", { d, class: `phase ${use} ${style}` });
}

function hostOf(rank) {
  return plot.hosts[search(plot.hosts, rank + 1) - 1]?.[1] ?? "";
}

/** A lane for each rank, or for each band of ranks if there are many. Returns where the lanes end. */
function drawRanks(top, shown) {
  const count = view.end - view.first;
  const size = 2 ** Math.max(0, Math.ceil(Math.log2(count / LANES)));
  const lanes = Math.ceil(count / size);
  const pitch = lanes > 8 ? 16 : 21;
  let gaps = "";
  for (let lane = 0; lane < lanes; lane++) {
    const first = view.first + lane * size;
    const end = Math.min(first + size, view.end);
    const y = top + lane * pitch;
    gaps += `M${left} ${y}H${right}`;
    const text = label(y + pitch / 2, end - first > 1 ? `${first}–${end - 1}` : `rank ${first}`, size > 1 ? "band" : "");
    if (size > 1) text.addEventListener("click", () => show({ first, end }));
    const host = hostOf(first);
    if (left > 100 && plot.hosts.length > 1 && host === hostOf(end - 1) && (!lane || host !== hostOf(first - 1))) {
      add("text", { x: 0, y: y + pitch / 2 + 4 }, host.length > 11 ? `…${host.slice(-10)}` : host);
    }
  }
  drawSpans(plot.spans, top, lanes * pitch, shown.length > MANY_INCIDENTS ? 0 : 1, "faint");
  add("path", { class: "gaps", d: gaps });

  const yOf = (rank) => top + (Math.floor((rank - view.first) / size) + 0.5) * pitch;
  const hasLane = (rank) => rank >= view.first && rank < view.end;
  for (const [time, rank, slowdown] of plot.stragglers) {
    if (!inView(time) || !hasLane(rank)) continue;
    add("circle", { cx: xOf(time), cy: yOf(rank), r: 4, class: "slow" });
    targets.push({ x: xOf(time), y: yOf(rank), text: `Rank ${rank} is a straggler, ${slowdown} times as slow` });
  }
  const side = shown.length > MANY_INCIDENTS ? 9 : 13;
  const drawn = new Set();
  for (const incident of shown) {
    for (const [kind, rank] of incident.faults) {
      if (rank >= 0 && !hasLane(rank)) continue;
      const x = Math.round(clamp(xOf(incident.began), left, right));
      const y = rank < 0 ? top - 6 : yOf(rank);
      if (drawn.has(`${kind} ${x} ${y}`)) continue;
      drawn.add(`${kind} ${x} ${y}`);
      add("rect", { x: x - side / 2, y: y - side / 2, width: side, height: side, class: `mark ${kind}` });
      targets.push({ x, y, incident });
    }
  }
  return top + lanes * pitch;
}

function drawCheckpoints(y) {
  label(y, "checkpoints");
  const byPixel = new Map(plot.checkpoints.filter(([time]) => inView(time)).map(([time, step]) => [Math.round(xOf(time)), step]));
  add("path", { class: "saved", d: [...byPixel.keys()].map((x) => `M${x} ${y - 4}v8`).join("") });
  for (const [x, step] of byPixel) targets.push({ x, y, text: `Checkpoint of step ${grouped(step ?? 0)}` });
}

/** The range of a chart. A few values far above the rest, such as the first losses, are left to run off its top. */
function scaleFor(values, fromZero) {
  values.sort();
  const lowest = values[0] ?? 0;
  const highest = values.at(-1) ?? 1;
  const usual = values[Math.floor(values.length * 0.995)] ?? 1;
  if (lowest > 0 && usual > 10 * values[values.length >> 1]) {
    const share = (value) => Math.log(value / lowest) / Math.log(highest / lowest);
    return { ticks: [lowest, Math.sqrt(lowest * highest), highest].map((tick) => +tick.toPrecision(2)), share, note: "log scale" };
  }
  const base = fromZero ? 0 : lowest;
  const top = usual > base && highest - usual > usual - base ? usual : highest;
  const third = (top - base) / 3 || Math.abs(base) || 1;
  const power = 10 ** Math.floor(Math.log10(third));
  const step = power * ([1, 2, 2.5, 5].find((factor) => factor * power >= third) ?? 10);
  const low = Math.floor(base / step) * step;
  const steps = Math.max(1, Math.ceil((top - low) / step));
  const ticks = Array.from({ length: steps + 1 }, (_, index) => low + index * step);
  return { ticks, share: (value) => (value - low) / (steps * step), over: highest > ticks.at(-1) && highest };
}

/** Each column of pixels gets its lowest and highest value, so no spike is lost. The line breaks where nothing trained. */
function drawChart(top, title, column, format) {
  const first = Math.max(0, search(plot.progress, view.from) - 1);
  const rows = plot.progress.slice(first, search(plot.progress, view.to) + 1).filter((row) => row[column] !== null);
  const { ticks, share, note, over } = scaleFor(Float64Array.from(rows, (row) => row[column]), column === STEP_SECONDS);
  const yOf = (value) => +(top + CHART_HEIGHT * (1 - Math.min(share(value), 1.1))).toFixed(1);

  const heading = add("text", { x: left, y: top - 7, class: "title" }, title);
  if (note || over) heading.append(add("tspan", { dx: 8 }, note ?? `up to ${format(over)}`));
  for (const tick of ticks) {
    add("path", { class: "grid", d: `M${left} ${Math.round(yOf(tick)) + 0.5}H${right}` });
    label(yOf(tick), format(tick));
  }
  const columns = new Map();
  for (const row of rows) {
    const x = Math.round(xOf(row[TIME]));
    const [least, most] = columns.get(x) ?? [Infinity, -Infinity];
    columns.set(x, [Math.min(least, row[column]), Math.max(most, row[column])]);
  }
  const breaks = plot.spans
    .filter(([from, to, use]) => !["training", "redone", "uncertain"].includes(use) && xOf(to) - xOf(from) > 6)
    .map(([from, to]) => [xOf((from + to) / 2)]);
  let d = "";
  let stretch = -1;
  for (const [x, [least, most]] of columns) {
    d += `${search(breaks, x) === stretch ? "L" : "M"}${x} ${yOf(most)}V${yOf(least)}`;
    stretch = search(breaks, x);
  }
  const frame = add("svg", { x: left, y: top - 2, width: right - left, height: CHART_HEIGHT + 4 });
  frame.append(add("path", { d, class: "curve", transform: `translate(${-left} ${2 - top})`, "aria-label": title }));
  return top + CHART_HEIGHT;
}

function drawAxis() {
  const grain = TICKS.find((seconds) => xOf(seconds) - xOf(0) >= 96) ?? (view.to - view.from) / 4;
  const first = Math.ceil((plot.clock + view.from) / grain);
  for (let tick = first, time; (time = tick * grain - plot.clock) <= view.to; tick++) {
    const x = Math.round(xOf(time)) + 0.5;
    const withDay = grain >= 60 && (tick === first || (tick * grain) % 86400 === 0);
    add("path", { class: "grid", d: `M${x} ${bottom}v5` });
    if (x < right - 24) add("text", { x, y: bottom + 17, "text-anchor": "middle" }, clock(time, grain, withDay));
  }
}

/** The job's lane. A recovery that is wide enough shows its stages. */
function drawJob(shown) {
  label(11, "job", "title");
  drawSpans(plot.spans, 0, 22, shown.length > MANY_INCIDENTS ? 0 : 2);
  if (shown.length > MANY_INCIDENTS) drawSpans(plot.spans, 16, 6, 1); // at full height they would hide the training
  for (const incident of shown) {
    if (xOf(incident.ended) - xOf(incident.began) < 60) continue;
    const stages = incident.stages.map(([name, from, to]) => [from, Math.min(to, incident.ended), name]);
    drawSpans(stages, 0, 22, 1);
    for (const [from, to, name] of stages) {
      const x = Math.max(xOf(from), left);
      const room = Math.min(xOf(to), right) - x;
      const [word] = name.split("_");
      if (room > 7 * word.length + 8) add("text", { x: x + 5, y: 15, class: `stage ${name}` }, word);
    }
  }
}

function draw() {
  svg.replaceChildren();
  targets = [];
  right = svg.clientWidth - 8;
  left = plot.hosts.length > 1 && right > 600 ? 140 : 76;
  const shown = plot.incidents.filter((incident) => inView(incident.began, incident.ended));
  drawJob(shown);
  bottom = drawRanks(34, shown);
  if (plot.checkpoints.length) {
    drawCheckpoints(bottom + 11);
    bottom += 18;
  }
  for (const [title, column, format] of [["Step time", STEP_SECONDS, shortSeconds], ["Loss", LOSS, short]]) {
    if (plot.progress.some((row) => row[column] !== null)) bottom = drawChart(bottom + 34, title, column, format);
  }
  drawAxis();
  pointer = add("rect", { class: "pointer", height: bottom, width: 0 });
  svg.style.height = `${bottom + 22}px`;
}

function show(change) {
  view = { ...view, ...change };
  const width = clamp(view.to - view.from, SHORTEST_VIEW, length);
  view.from = clamp(view.from, 0, length - width);
  view.to = view.from + width;
  reset.hidden = width === length && view.end - view.first === plot.ranks;
  tip.hidden = true;
  draw();
}

function showIncident({ since, ended }) {
  const margin = (ended - since) / 4;
  show({ from: since - margin, to: ended + margin });
}

function nearest(x, y) {
  const distance = (target) => Math.hypot(target.x - x, target.y - y);
  return targets.filter((target) => distance(target) <= NEAR).sort((a, b) => distance(a) - distance(b))[0];
}

function describeMoment(time) {
  const use = plot.spans[search(plot.spans, time, 1)]?.[2];
  const name = document.querySelector(`[data-use="${use}"] th`)?.textContent ?? "";
  const lines = [`${clock(time, (view.to - view.from) / 500 < 1 ? 0.01 : 1, true)} · ${name}`];
  const row = plot.progress[search(plot.progress, time)];
  if (row && (use === "training" || use === "redone")) {
    const loss = row[LOSS] === null ? "" : `, loss ${row[LOSS]}`;
    lines.push(`Up to step ${grouped(row[STEP] ?? 0)}: ${shortSeconds(row[STEP_SECONDS] ?? 0)} a step${loss}`);
  }
  return lines;
}

function describeIncident(incident) {
  const number = plot.incidents.indexOf(incident) + 1;
  const text = (selector) => document.querySelector(`#incident-${number} ${selector}`)?.textContent.slice(0, 300);
  return [`Incident ${number} cost ${text(".cost")}`, text(".fault"), text(".stages")].filter(Boolean);
}

function describe(x, y) {
  const target = nearest(x, y);
  if (!target) return describeMoment(timeAt(x));
  return target.incident ? describeIncident(target.incident) : [target.text];
}

function placeOf(event) {
  const box = svg.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

svg.addEventListener("pointerdown", (event) => {
  const [x] = placeOf(event);
  if (event.button || x < left - NEAR) return;
  dragFrom = x;
  svg.setPointerCapture(event.pointerId);
});

svg.addEventListener("pointermove", (event) => {
  const [x, y] = placeOf(event);
  const ends = [x, dragFrom ?? x].map((end) => clamp(end, left, right));
  pointer.setAttribute("x", Math.min(...ends));
  pointer.setAttribute("width", Math.max(1, Math.abs(ends[0] - ends[1])));
  tip.hidden = dragFrom !== null || x < left - NEAR;
  if (tip.hidden) return;
  const lines = describe(x, y);
  tip.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("p"), { textContent })));
  const card = tip.parentElement.getBoundingClientRect();
  tip.style.left = `${clamp(event.clientX - card.left + 12, 0, card.width - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY - card.top + 16}px`;
});

svg.addEventListener("pointerup", (event) => {
  const [x, y] = placeOf(event);
  const began = dragFrom;
  dragFrom = null;
  if (began === null) return;
  const incident = nearest(x, y)?.incident;
  if (Math.abs(x - began) > 4) show({ from: timeAt(Math.min(x, began)), to: timeAt(Math.max(x, began)) });
  else if (incident) showIncident(incident);
});

svg.addEventListener("pointerleave", () => {
  dragFrom = null;
  tip.hidden = true;
  pointer.setAttribute("width", 0);
});

reset.addEventListener("click", () => show(whole));
addEventListener("resize", draw);
if (plot.ranks > LANES) document.getElementById("hint").textContent = "Drag to zoom, or click a fault or a band of ranks.";
draw();
