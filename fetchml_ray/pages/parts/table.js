// Tables, and lists of named values.

import { h } from "../dom.js";

/**
 * A column is `{title, cell(row), kind}`, where `kind` is its cells' class. One whose cells are all
 * empty is left out. On a phone each row becomes a block, and with `wide` its values stay side by side.
 */
export function table(label, columns, rows, { key = (row) => row.id, wide = false } = {}) {
  const filled = columns
    .map((column) => ({ ...column, cells: rows.map(column.cell) }))
    .filter(({ cells }) => cells.some((cell) => cell || cell === 0));
  const heading = ({ title, heading, kind, sorted }) =>
    h("th", { scope: "col", class: kind, "aria-sort": sorted }, heading?.() ?? title);
  const line = (row, at) =>
    h(
      "tr",
      { "data-key": key(row), class: row.rowKind },
      filled.map(({ title, kind, cells }) =>
        h("td", { class: kind, "data-label": title }, cells[at]),
      ),
    );
  return h(
    "div",
    { class: wide ? "table wide" : "table stacking", "data-key": label },
    h(
      "table",
      { "aria-label": label, style: wide && `--values: ${filled.length - 1}` },
      h("thead", {}, h("tr", {}, filled.map(heading))),
      h("tbody", {}, rows.map(line)),
    ),
  );
}

/** Takes `[name, value]` pairs, and leaves out those with no value. */
export function facts(given) {
  const known = given.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    {},
    known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

export function note(...text) {
  return h("p", { class: "muted" }, text);
}

export function notices(texts, kind = "notice") {
  return h(
    "div",
    {},
    texts.filter(Boolean).map((text) => h("p", { class: kind }, text)),
  );
}
