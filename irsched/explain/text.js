"use strict";
// Numbers and elements. Strings only ever become text nodes, since the IR may be a stranger's.

function duration(ns) {
  return Math.abs(ns) >= 1e6 ? `${(ns / 1e6).toFixed(2)} ms` : `${(ns / 1e3).toFixed(1)} us`;
}

function size(bytes) {
  for (const [unit, scale] of [
    ["GB", 1e9],
    ["MB", 1e6],
    ["kB", 1e3],
  ]) {
    if (Math.abs(bytes) >= scale) return `${(bytes / scale).toFixed(2)} ${unit}`;
  }
  return `${bytes} B`;
}

const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const byId = (id) => document.getElementById(id);

// `spec` is a tag with classes, as in "td.number".
function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.filter(Boolean));
  return node;
}

function button(label, onclick) {
  return Object.assign(element("button", label), { onclick });
}

function sourceLine(source) {
  return Object.assign(element("code", source.split("/").pop()), { title: source });
}

// Adds a few entries to `parent` at a time, and gives the button that asks for more.
function paged(parent, entries, make, first) {
  let shown = 0;
  const more = button("", () => show(200));
  function show(count) {
    parent.append(...entries.slice(shown, shown + count).map((x, n) => make(x, shown + n)));
    shown += count;
    more.textContent = `${entries.length - shown} more`;
    more.hidden = shown >= entries.length;
  }
  show(first);
  return more;
}

// A heading that starts with "#" stands over numbers.
function table(headings, entries, cells, first = 8) {
  const row = (tag, contents) =>
    element(
      "tr",
      ...contents.map((x, n) => element(headings[n][0] === "#" ? `${tag}.number` : tag, x)),
    );
  const head = element(
    "thead",
    row(
      "th",
      headings.map((x) => x.replace("#", "")),
    ),
  );
  const body = element("tbody");
  const more = paged(body, entries, (entry) => row("td", cells(entry)), first);
  return element("div", element("table", head, body), more);
}
