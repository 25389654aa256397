// Draws the report from the JSON that page.py embeds, with a function for each section.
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

function excerpts(samples) {
  const auxiliaries = [...new Set(samples.flatMap((sample) => Object.keys(sample.auxiliary ?? {})))];
  const present = (keys) => keys.filter((key) => samples.some((sample) => key in sample));
  const [before, after] = [present(["step", "correctness"]), present(["reward", "turns", "segments"])];
  return table(
    ["response", ...before, ...auxiliaries, ...after],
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
    finding.samples.length > 0 && html("details", {}, html("summary", {}, "Sample responses"), excerpts(finding.samples)),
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

// A run's gain on a held-out set, as answer format and the rest.
function formatSplit(run, gain) {
  const { format, rest, unreadable, misread, is_rest_known, is_extraction_known, is_mostly_format } = gain.split;
  const what = is_extraction_known ? "unreadable or cut off" : "cut off", [first, last] = gain.steps;
  const unseen = !is_extraction_known && " The reward does not say whether it found an answer.";
  const heading = row(html("h3", {}, "Format or substance?"), runs.length > 1 && named(run), is_mostly_format && html("span", { class: "badge warning" }, "mostly format"));
  if (![...unreadable, ...misread].some(Boolean)) return html("div", { class: "split" }, heading, soft(`No response is ${what} at step ${first} or ${last}.`, unseen));
  const parts = { "whole gain": gain, format, ...is_rest_known && { "the rest": rest } }, ends = Object.values(parts).flatMap((part) => part.interval);
  return html("div", { class: "split" }, heading,
    html("div", { class: "parts" }, Object.entries(parts).map(([label, part]) =>
      [html("span", {}, label), html("span", {}, interval(part)), intervalBar(part, Math.min(0, ...ends), Math.max(0, ...ends), run.colour)])),
    soft(`${percent(unreadable[0])} of responses are ${what} at step ${first}, and ${percent(unreadable[1])} at step ${last}.`, unseen,
      misread.some(Boolean) && ` Another ${percent(misread[0])} and ${percent(misread[1])} end with the gold answer, but are graded wrong.`,
      is_rest_known ? " The rest is the gain where both models' answers could be read."
        : " No problem has a readable answer at both steps, so any gain beyond format is unknown."));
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
    card(summary(name), runs.filter((run) => run.evaluations[name]?.gain?.split).map((run) => formatSplit(run, run.evaluations[name].gain)))));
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
  return sampled.length > 0 && [
    html("p", { class: "soft" }, "Whole responses from a few groups of some steps, untied groups first, and from the first and last evaluations. ",
      "Click one to read it. Auxiliary rewards are shown before their weights and gates."),
    chooser("Run", sampled, (run) => run.name, (run) => responseBrowser(run.rollouts)),
  ];
}

function recipes() {
  const origin = ({ parent }) => (parent ? `step ${parent.step} of ${parent.run_dir}` : "–");
  const common = { folder: (run) => run.folder, model: (run) => run.model, objective: (run) => run.objective, steps: (run) => `${run.step} of ${run.steps}` };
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
// An open response keeps its summary in view, just under the header, whose height varies with the runs' names.
new ResizeObserver(([{ target }]) => document.body.style.setProperty("--header", `${target.offsetHeight}px`)).observe(document.querySelector("header"));
