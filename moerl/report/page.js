"use strict";
// Draws the report from the JSON that page.py embeds: first the building blocks, then a function for each section.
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
const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(3);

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
function chooser(label, items, name, render, first = 0) {
  const menu = html("select", {}, items.map((item) => html("option", {}, name(item))));
  const shown = html("div");
  menu.selectedIndex = first;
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

const { runs, settings } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2f74d0", "#e0732b", "#1e9e74", "#c653a0", "#8a6be0", "#a68a0d", "#3aa6c4", "#7d8796"];
const SHADES = ["#41608f", "#7fa3d1", "#d9a441", "#8fbf9f", "#a9b1bd"];
const PHASES = { collect: "sampling and grading", update: "updating", sync: "weight sync", probe: "drift probe", eval: "evaluation" };
const HEADLINE = `reward/mean reward/correctness reward/accuracy reward/tied_groups policy/sampled_entropy response/length
  response/truncated response/turns response/limited policy/clip_fraction optim/grad_norm mismatch/kl policy/drift_kl router/load_entropy
  router/drift distill/kl sft/loss`.split(/\s+/);

runs.forEach((run, index) => (run.colour = COLOURS[index]));
const isAlarm = (finding) => finding.severity !== "note";
const lastStep = Math.max(1, ...runs.map((run) => run.step));
const onsets = runs.flatMap(({ findings, colour }) => findings.filter(isAlarm).map((alarm) => ({ ...alarm, colour })));
const named = (run) => html("span", {}, swatch(run.colour), run.name);
const namesIn = (part) => [...new Set(runs.flatMap((run) => Object.keys(run[part])))];
const linesOf = (part, name) => runs.filter((run) => run[part][name]).map((run) => ({ colour: run.colour, ...run[part][name] }));
const interval = ({ difference, interval: [low, high] }) => [signed(difference), " ", soft(`(${signed(low)} to ${signed(high)})`)];

function responses(samples) {
  const auxiliaries = [...new Set(samples.flatMap((sample) => Object.keys(sample.auxiliary ?? {})))];
  const present = (keys) => keys.filter((key) => samples.some((sample) => key in sample));
  const [before, after] = [present(["step", "correctness"]), present(["overlong_penalty", "kl_penalty", "reward", "advantage", "turns", "segments", "tokens"])];
  return table(
    ["response", ...before, ...auxiliaries, ...after].map((heading) => heading.replace("_", " ")),
    samples.map((sample) => [
      [sample.response ? html("pre", {}, sample.response) : soft("(empty) "), sample.finish === "length" ? soft("cut off ") : sample.limit && soft(`out of ${sample.limit} `), sample.fault && soft(sample.fault)],
      ...before.map((key) => number(sample[key])),
      ...auxiliaries.map((name) => number(sample.auxiliary?.[name])),
      ...after.map((key) => number(sample[key])),
    ]),
  );
}

function findingCard(run, finding) {
  const kept = finding.checkpoint_step === null ? "no earlier checkpoint is kept" : `the last checkpoint before is step ${finding.checkpoint_step}`;
  const parts = {
    Seen: finding.evidence,
    Layers: finding.layers.join(", "),
    Cause: finding.cause,
    Fix: isAlarm(finding) && [finding.fix, " ", soft("See ", finding.manual)],
    Try: isAlarm(finding) && finding.overrides.length > 0 && html("code", {}, finding.command),
  };
  return html("div", { class: `card finding ${finding.severity}` },
    row(html("span", { class: "badge" }, finding.severity), html("h3", {}, finding.symptom),
      soft(`from step ${finding.onset_step}`, isAlarm(finding) && `; ${kept}`), runs.length > 1 && named(run)),
    html("dl", {}, Object.entries(parts).filter(([, text]) => text).map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)])),
    finding.samples.length > 0 && html("details", {}, html("summary", {}, "Sample responses"), responses(finding.samples)),
  );
}

function findings() {
  const notes = runs.flatMap((run) => run.findings.filter((finding) => !isAlarm(finding)).map((finding) => [run, finding]));
  const clear = (run) => html("div", { class: "card finding good" }, row(html("span", { class: "badge" }, "no alarm"), named(run), soft(`in ${run.step} steps`)));
  return [
    runs.map((run) => (run.findings.some(isAlarm) ? run.findings.filter(isAlarm).map((finding) => findingCard(run, finding)) : clear(run))),
    notes.length > 0 && html("details", {},
      html("summary", {}, "Notes: ", [...new Set(notes.map(([, finding]) => finding.symptom))].join(", ")),
      notes.map(([run, finding]) => findingCard(run, finding))),
  ];
}

function curves() {
  const grid = (names) => html("div", { class: "grid" }, names.map((name) => chart(name, linesOf("curves", name), onsets, lastStep)));
  const all = namesIn("curves"), others = all.filter((name) => !HEADLINE.includes(name) && !/^eval\/[^/]*\/accuracy/.test(name)).sort();
  return all.length > 0 && [
    grid(HEADLINE.filter((name) => all.includes(name))),
    html("p", { class: "soft" }, onsets.length > 0 && "Dashed lines mark onsets. ", lastStep > 300 && "Each point is a stretch's mean, and the band its range."),
    others.length > 0 && html("details", {}, html("summary", {}, `${others.length} more metrics`), grid(others)),
  ];
}

function promotion(run) {
  const { promoted, step, test, gates } = run.promotion;
  return html("div", { class: `card finding ${promoted ? "good" : "warning"}` },
    row(html("span", { class: "badge" }, promoted ? "promoted" : "not promoted"), named(run),
      html("span", {}, `Step ${step} is best on validation data. On test data it gains `, interval(test))),
    table(["gate", "value", "limit", ""], gates.map((gate) => [gate.subject, number(gate.value), number(gate.limit), gate.passed ? "passed" : "FAILED"])));
}

function evaluations() {
  const figure = ({ values, low, high }, index) =>
    [values.at(index).toFixed(3), " ", low && soft(`(${low.at(index).toFixed(2)} to ${high.at(index).toFixed(2)})`)];
  const summary = (name) => table(
    ["run", "first", "last", "paired gain", "problems"],
    runs.filter((run) => run.evaluations[name]).map((run) => {
      const evaluation = run.evaluations[name];
      return [named(run), figure(evaluation, 0), figure(evaluation, -1), evaluation.gain ? interval(evaluation.gain) : "–", number(evaluation.gain?.problems)];
    }));
  const sets = namesIn("evaluations").map((name) => html("div", { class: "grid wide" },
    chart(`held-out accuracy on ${name}, with 95% intervals`, linesOf("evaluations", name), onsets, lastStep, { width: 580, height: 170, dots: true }),
    card(summary(name))));
  return sets.length > 0 && [sets, runs.filter((run) => run.promotion).map(promotion)];
}

function expertLoad() {
  const routed = runs.filter((run) => run.load);
  const maps = ({ load: { steps, layers, experts, shades } }) => {
    const bytes = Uint8Array.from(atob(shades), (character) => character.charCodeAt(0)), size = experts * steps.length;
    const map = (layer, row) => heatMap(layer, bytes.subarray(row * size, (row + 1) * size), steps, experts);
    return html("div", { class: layers.length > 2 ? "grid" : "grid wide" }, layers.map(map));
  };
  return routed.length > 0 && [
    chooser("Run", routed, (run) => run.name, maps),
    row(soft("Experts down, steps across. An eighth of the even load"), html("span", { class: "scale" }), soft("eight times it")),
  ];
}

function time() {
  function duration(seconds) {
    if (seconds < 120) return `${number(seconds)} s`;
    return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
  }
  const bars = runs.map((run) => {
    const phases = Object.entries(run.seconds).map(([phase, seconds], index) => [PHASES[phase], seconds, SHADES[index]]).filter(([, seconds]) => seconds);
    const total = phases.reduce((sum, [, seconds]) => sum + seconds, 0);
    return total > 0 && card(
      row(named(run), soft(duration(total))),
      html("div", { class: "bar" }, phases.map(([, seconds, colour]) => html("div", { style: `width:${(100 * seconds) / total}%;background:${colour}` }))),
      row(phases.map(([phase, seconds, colour]) => html("span", {}, swatch(colour), `${phase} ${Math.round((100 * seconds) / total)}%`))));
  });
  return bars.some(Boolean) && bars;
}

function rollouts() {
  const sampled = runs.filter((run) => run.rollouts.length);
  const groupCard = (group) => card(
    row(html("h3", {}, group.problem_id), group.responses[0].answer && soft("answer: ", group.responses[0].answer)),
    html("pre", { class: "prompt" }, group.prompt), responses(group.responses));
  const steps = (run) => chooser("Step", run.rollouts, ({ step }) => String(step), ({ groups }) => groups.map(groupCard), run.rollouts.length - 1);
  return sampled.length > 0 && [
    html("p", { class: "soft" }, "A few groups from each of some steps, untied ones first. Auxiliary rewards are shown before their weights and gates."),
    chooser("Run", sampled, (run) => run.name, steps),
  ];
}

function recipes() {
  const origin = ({ parent }) => (parent ? `step ${parent.step} of ${parent.run_dir}` : "–");
  const common = { model: (run) => run.model, objective: (run) => run.objective, steps: (run) => `${run.step} of ${run.steps}` };
  if (runs.some((run) => run.parent)) common["branched from"] = origin;
  const rows = Object.entries(common).map(([key, value]) => [key, ...runs.map(value)]);
  return card(table(["", ...runs.map(named)], [...rows, ...Object.entries(settings).map(([key, values]) => [key, ...values])]));
}

const sections = Object.entries({
  Findings: findings(), Curves: curves(), Evaluations: evaluations(), "Expert load": expertLoad(), Time: time(), Rollouts: rollouts(), Settings: recipes(),
}).filter(([, content]) => content);
const anchor = (title) => title.toLowerCase().replace(" ", "-");
document.title = `${runs.map((run) => run.name).join(", ")} · moerl`;
document.body.append(
  html("header", {}, html("div", {}, html("h1", {}, "moerl"), runs.map(named),
    html("nav", {}, sections.map(([title]) => html("a", { href: `#${anchor(title)}` }, title))))),
  html("main", {}, sections.map(([title, content]) => html("section", { id: anchor(title) }, html("h2", {}, title), content))),
);
