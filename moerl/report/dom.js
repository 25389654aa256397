"use strict";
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
