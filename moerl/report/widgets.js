"use strict";
// The report's building blocks: elements, tables, menus and charts.
// Strings only ever become text nodes, so nothing that a model wrote can become markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const swatch = (colour) => html("span", { class: "swatch", style: `background:${colour}` });
const soft = (...text) => html("span", { class: "soft" }, text);
const card = (...children) => html("div", { class: "card" }, children);
const row = (...children) => html("div", { class: "row" }, children);
const signed = (value, digits = 3) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(1).replace(".0e", "e");
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

function table(headings, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, line("th", headings), rows.map((cells) => line("td", cells)));
}

// A menu, and below it whatever `render` makes of the chosen item.
function chooser(label, items, name, render) {
  const menu = html("select", {}, items.map((item) => html("option", {}, name(item))));
  const shown = html("div");
  menu.onchange = () => shown.replaceChildren(html("div", {}, render(items[menu.selectedIndex])));
  menu.onchange();
  return [items.length > 1 && html("p", {}, html("label", {}, label + " ", menu)), shown];
}

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

// Each of `lines` has a colour, steps and values, and perhaps a band from `low` to `high`.
function chart(title, lines, onsets, lastStep, { width = 280, height = 132, dots = false } = {}) {
  const [left, right, top, bottom] = [38, width - 12, 8, height - 16];
  const plotted = lines.flatMap((line) => [...line.values, ...(line.low ?? []), ...(line.high ?? [])]);
  const isLog = /^mismatch\/(kl|max_abs)$/.test(title) && Math.min(...plotted) > 0;
  const scaled = isLog ? Math.log10 : (value) => value;
  let [least, most] = [scaled(Math.min(...plotted)), scaled(Math.max(...plotted))];
  if (isLog) [least, most] = [Math.floor(least), Math.floor(most) + 1];
  const margin = most - least > 1e-6 * Math.abs(most) ? 0.06 * (most - least) : Math.abs(most) / 10 || 1;
  const [low, high] = [least - margin, most + margin];
  const x = (step) => (left + ((right - left) * step) / lastStep).toFixed(1);
  const level = (value) => (bottom - ((bottom - top) * (value - low)) / (high - low)).toFixed(1);
  const points = (steps, values) => steps.map((step, index) => `${x(step)},${level(scaled(values[index]))}`);
  const upright = (step, attributes, ...children) =>
    svg("line", { x1: x(step), x2: x(step), y1: top, y2: bottom, ...attributes }, children);

  const cursor = upright(0, { class: "cursor", visibility: "hidden" });
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ticks(low, high, 4).filter((tick) => !isLog || Number.isInteger(tick)).map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: level(tick), y2: level(tick) }),
      svg("text", { x: left - 4, y: level(tick), dy: 3, "text-anchor": "end" }, number(isLog ? 10 ** tick : tick)),
    ]),
    ticks(0, lastStep, 5).filter(Number.isInteger)
      .map((step) => svg("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, String(step))),
    lines.map(({ colour, steps, values, low, high }) => [
      low && svg("polygon", { points: [...points(steps, low), ...points(steps, high).reverse()], fill: colour, opacity: 0.16 }),
      svg("polyline", { points: points(steps, values), fill: "none", stroke: colour, "stroke-width": 1.4, "stroke-linejoin": "round" }),
      (steps.length === 1 || (dots && steps.length < 60)) &&
        steps.map((step, index) => svg("circle", { cx: x(step), cy: level(scaled(values[index])), r: 2.5, fill: colour })),
    ]),
    onsets.map((alarm) => upright(alarm.onset_step, { class: "onset", stroke: alarm.colour }, svg("title", {}, alarm.symptom))),
    cursor,
  );

  // A line of its own for many values, so that the layout does not jump as they change.
  const readout = html("span", { style: lines.length > 2 ? "width:100%;white-space:nowrap" : "" });
  function read(step) {
    const nearest = ({ steps }) => steps.reduce((best, candidate, index) => (Math.abs(candidate - step) < Math.abs(steps[best] - step) ? index : best), 0);
    const values = lines.map((line) => html("span", { style: `color:${line.colour}` }, " " + number(line.values[nearest(line)])));
    readout.replaceChildren(step < lastStep ? `step ${lines[0].steps[nearest(lines[0])]}` : "", ...values);
  }
  picture.onpointermove = ({ clientX }) => {
    const box = picture.getBoundingClientRect(), place = ((clientX - box.left) / box.width) * width;
    const step = lastStep * Math.min(1, Math.max(0, (place - left) / (right - left)));
    fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
    read(step);
  };
  picture.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    read(lastStep);
  };
  read(lastStep);
  return html("figure", { class: "card" }, html("figcaption", {}, title, readout), picture);
}

// A difference and its interval, drawn on a scale from `least` to `most` that has a line at zero.
function intervalBar({ difference, interval: [low, high] }, least, most, colour) {
  const x = (value) => `${(4 + (92 * (value - least)) / (most - least)).toFixed(1)}%`;
  return svg("svg", { class: "interval", "aria-hidden": "true" },
    svg("line", { class: "cursor", x1: x(0), x2: x(0), y1: 0, y2: 20 }),
    svg("line", { x1: x(low), x2: x(high), y1: 10, y2: 10, stroke: colour, "stroke-width": 8, opacity: 0.35 }),
    svg("circle", { cx: x(difference), cy: 10, r: 3.5, fill: colour }));
}

// One layer's `shades` run from 0, at an eighth of the even load, to 255 at eight times it.
function heatMap(layer, shades, steps, experts) {
  const canvas = html("canvas", { width: steps.length, height: experts, role: "img", "aria-label": `layer ${layer}` });
  const image = new ImageData(steps.length, experts);
  shades.forEach((shade, cell) => {
    const far = Math.abs(shade - 127.5) / 127.5, end = shade < 128 ? [33, 102, 172] : [178, 24, 43];
    image.data.set([...end.map((channel) => 247 + far * (channel - 247)), 255], 4 * cell);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);

  const range = `steps ${steps[0]} to ${steps.at(-1)}`, readout = html("span", {}, range);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const within = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
    const [column, expert] = [within(offsetX / canvas.clientWidth, steps.length), within(offsetY / canvas.clientHeight, experts)];
    const times = 2 ** ((shades[expert * steps.length + column] / 255) * 6 - 3);
    readout.textContent = `step ${steps[column]}, expert ${expert}: ${times.toFixed(1)}×`;
  };
  canvas.onpointerleave = () => (readout.textContent = range);
  return html("figure", { class: "card" }, html("figcaption", {}, `layer ${layer}`, readout), canvas);
}
