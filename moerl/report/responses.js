// The rollouts section: a search over the whole responses that samples.py chose, each of which opens into its turns.
// A response's text joins the page only once it is opened, since one can have a hundred thousand characters.
const GROUPS_AT_ONCE = 6, PREVIEW_CHARACTERS = 240, PROMPT_CHARACTERS = 400, LONG_PART_CHARACTERS = 1000, MOST_MARKS = 200;
const TONES = { right: "good", partial: "warning", wrong: "fatal", fault: "note" };
const GRADES = ["right", "partial", "wrong", "cut-off", "unreadable", "fault"];

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const textsOf = ({ parts, fault }) => [...parts.flatMap(({ tool, text }) => [tool, text]), fault ?? ""];
const isIn = (pattern, text) => text.search(pattern) >= 0;

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The text as nodes, with the first matches of `pattern` marked.
function marked(text, pattern) {
  const nodes = [];
  let end = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    if (nodes.length >= 2 * MOST_MARKS) break;
    nodes.push(text.slice(end, match.index), html("mark", {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

// A short stretch of a response: around its first match, or else its end, where the answer is.
function preview(response, pattern) {
  const hit = pattern && textsOf(response).find((text) => isIn(pattern, text));
  const last = response.parts.findLast(({ role }) => role === "assistant") ?? response.parts.at(-1);
  const text = hit || (last.tool ? `${last.tool}(${last.text})` : last.text);
  const start = Math.max(0, hit ? text.search(pattern) - 30 : text.length - PREVIEW_CHARACTERS / 2);
  const end = start + PREVIEW_CHARACTERS, shown = text.slice(start, end).replace(/\s*\n\s*/g, " ↵ ");
  return text ? [start > 0 && "… ", marked(shown, pattern), end < text.length && " …"] : soft("(empty)");
}

function partBlock({ role, kind, tool, text }, pattern) {
  const isOwn = role === "assistant", label = isOwn ? { text: "reply", reasoning: "reasoning", call: "call" }[kind] : role;
  return html("div", { class: `part ${isOwn ? kind : "read"}` },
    html("div", { class: "label" }, label),
    html("div", {}, tool && html("code", {}, marked(tool, pattern)),
      (text || !tool) && html("pre", {}, text ? marked(text.replace(/^\n+|\n$/g, ""), pattern) : soft("(empty)"))));
}

function transcript(response, pattern) {
  const { parts, fault } = response, turns = [...new Set(parts.map(({ turn }) => turn))];
  return html("div", { class: "transcript" },
    turns.map((place) => html("div", { class: "turn" },
      turns.length > 1 && html("h4", {}, `Turn ${place}`),
      parts.filter(({ turn }) => turn === place).map((part) => partBlock(part, pattern)))),
    fault && partBlock({ role: "fault", text: fault }, pattern));
}

// A button that scrolls to each marked match of an open response in turn.
function matchButton(body) {
  const marks = [...body.querySelectorAll("mark")], button = html("button", { class: "match" }, `Go to match (${marks.length})`);
  let index = -1;
  button.onclick = () => {
    marks[index]?.classList.remove("current");
    index = (index + 1) % marks.length;
    marks[index].classList.add("current");
    marks[index].scrollIntoView({ block: "center" });
    button.textContent = `Match ${index + 1} of ${marks.length}`;
  };
  return marks.length > 0 && button;
}

// A button that shrinks each long part of an open response to a few lines, so that an episode's course can be seen.
function foldButton(body, parts) {
  const button = html("button", { class: "fold" }, "Fold long parts");
  button.onclick = () => {
    button.textContent = body.classList.toggle("folded") ? "Unfold" : "Fold long parts";
    body.parentNode.scrollIntoView({ block: "nearest" });
  };
  return parts.length > 1 && parts.some(({ text }) => text.length > LONG_PART_CHARACTERS) && button;
}

// A menu that scrolls to a turn of an open response.
function turnMenu(body) {
  const headings = [...body.querySelectorAll("h4")];
  const menu = html("select", { "aria-label": "Turn" }, html("option", {}, "Go to turn"), headings.map((heading) => html("option", {}, heading.textContent)));
  menu.onchange = () => {
    headings[menu.selectedIndex - 1].scrollIntoView();
    menu.selectedIndex = 0;
  };
  return headings.length > 3 && menu;
}

function responseRow(response, pattern) {
  const { grades: [grade, ...flaws], figures, auxiliary, limit } = response;
  const { reward, correctness, advantage, turns, segments, tokens, ...penalties } = figures;
  const scores = { reward, ...(correctness !== reward && { correctness }), ...auxiliary, ...penalties };
  const facts = [
    ...Object.entries(scores).filter(([, value]) => value !== undefined).map(([name, value]) => [name.replace("_", " "), number(value)]),
    advantage !== undefined && ["advantage", signed(advantage, 2)],
  ].filter(Boolean).map(([name, value]) => html("span", {}, name, " ", html("strong", {}, value)));
  const sizes = [turns && counted(turns, "turn"), segments > 1 && counted(segments, "segment"), tokens !== undefined && counted(tokens, "token")];
  const notes = [...flaws.map((flaw) => flaw.replace("-", " ")), limit && limit !== "tokens" && `out of ${limit}`].filter(Boolean);
  const about = html("span", { class: "about" }, facts, sizes.filter(Boolean).map((size) => html("span", {}, size)),
    notes.map((note) => html("span", { class: "flaw" }, note)));
  const details = html("details", { class: `response ${TONES[grade]}` },
    html("summary", {}, html("span", { class: "badge" }, grade), about, html("span", { class: "preview" }, preview(response, pattern))));
  details.ontoggle = () => {
    if (!details.open) return details.scrollIntoView({ block: "nearest" }); // it may be closed from far down
    if (details.children.length > 1) return;
    const body = transcript(response, pattern);
    details.append(body);
    about.append(html("span", { class: "controls" }, matchButton(body), foldButton(body, response.parts), turnMenu(body)));
  };
  return details;
}

function promptBlock(prompt, pattern) {
  const whole = html("pre", { class: "prompt" }, marked(prompt, pattern));
  if (prompt.length <= PROMPT_CHARACTERS || whole.querySelector("mark")) return prompt && whole;
  // Its end is the question, and its start often a system prompt that every problem shares.
  const end = html("pre", { class: "prompt" }, "… ", marked(prompt.slice(-PROMPT_CHARACTERS), pattern));
  const button = html("button", { class: "link" }, "Show the whole prompt");
  button.onclick = () => {
    end.replaceWith(whole);
    button.remove();
  };
  return [end, button];
}

function groupCard({ label, group, matching }, pattern, promptPattern) {
  const { problem_id, answer, prompt, size } = group;
  return html("div", { class: "card group" },
    row(html("h3", {}, marked(problem_id, promptPattern)), soft(label),
      soft(matching.length < size ? `${matching.length} of ${counted(size, "response")}` : counted(size, "response"))),
    promptBlock(prompt, promptPattern),
    answer && html("pre", { class: "answer" }, soft("gold answer "), answer),
    matching.map((response) => responseRow(response, pattern)));
}

// The search box and menus for one run's `samples`, and below them the groups that match.
function responseBrowser(samples) {
  const menu = (label, all, choices) =>
    html("select", { "aria-label": label }, html("option", { value: "" }, all), choices.map((choice) => html("option", { value: choice }, choice)));
  const box = html("input", { type: "search", placeholder: "Search the responses", "aria-label": "Search the responses" });
  const step = menu("Step", "all steps", samples.map(({ label }) => label)), grade = menu("Grade", "any grade", GRADES);
  const inPrompts = html("input", { type: "checkbox", checked: "" });
  const status = html("span", { class: "soft", role: "status" }, "Unpacking …"), list = html("div");
  const more = html("button", { hidden: "" }, "Show more");
  const tools = html("div", { class: "row tools" }, box, step, grade, html("label", {}, inPrompts, " and prompts"), status);
  let groups = [], pause;

  function search() {
    const pattern = box.value && new RegExp(box.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    const promptPattern = inPrompts.checked && pattern;
    const chosen = groups.filter(({ label }) => !step.value || label === step.value);
    const found = chosen.map(({ label, group }) => {
      const isWanted = !pattern || (promptPattern && [group.prompt, group.problem_id].some((text) => isIn(pattern, text)));
      const matching = group.responses.filter((response) =>
        (!grade.value || response.grades.includes(grade.value)) && (isWanted || textsOf(response).some((text) => isIn(pattern, text))));
      return { label, group, matching };
    }).filter(({ matching }) => matching.length);
    const all = chosen.reduce((sum, { group }) => sum + group.responses.length, 0);
    const shown = found.reduce((sum, { matching }) => sum + matching.length, 0);
    status.textContent = (pattern || grade.value ? `${shown.toLocaleString("en")} of ` : "") + counted(all, "response");
    list.replaceChildren(found.length ? "" : card(soft("Nothing in this page matches. "), html("code", {}, "moerl rollouts"), soft(" searches every stored response.")));
    more.onclick = () => {
      list.append(...found.splice(0, GROUPS_AT_ONCE).map((entry) => groupCard(entry, pattern, promptPattern)));
      more.hidden = !found.length;
      more.textContent = `Show more (${counted(found.length, "group")} left)`;
    };
    more.onclick();
  }

  Promise.all(samples.map(async ({ label, groups }) => (await unpack(groups)).map((group) => ({ label, group })))).then((unpacked) => {
    groups = unpacked.flat();
    step.onchange = grade.onchange = inPrompts.onchange = search;
    box.oninput = () => {
      clearTimeout(pause);
      pause = setTimeout(search, 150);
    };
    search();
  });
  return [tools, list, more];
}
