function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

// Each of `lines` has a colour, steps and values, and perhaps a band from `low` to `high`.
function chart(title, lines, onsets, lastStep, { width = 280, height = 132, dots = false } = {}) {
  const [left, right, top, bottom] = [38, width - 12, 8, height - 16];
  const every = lines.flatMap((line) => [...line.values, ...(line.low ?? []), ...(line.high ?? [])]);
  const isLog = /^mismatch\/(kl|max_abs)$/.test(title) && Math.min(...every) > 0;
  const scaled = isLog ? Math.log10 : (value) => value;
  let [least, most] = [scaled(Math.min(...every)), scaled(Math.max(...every))];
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
    onsets.map((own) => upright(own.onset_step, { class: "onset", stroke: own.colour }, svg("title", {}, own.symptom))),
    cursor,
  );

  // A line of its own for many values, so that the layout does not jump as they change.
  const readout = html("span", { style: lines.length > 2 ? "width:100%;white-space:nowrap" : "" });
  function read(step) {
    const nearest = ({ steps }) => steps.reduce((best, own, index) => (Math.abs(own - step) < Math.abs(steps[best] - step) ? index : best), 0);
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
