// The list of sweeps.

import { addressWith } from "../address.js";
import { h } from "../dom.js";
import { outcome } from "../format.js";
import { AGE, STATE, USER } from "../parts/columns.js";
import { named, sweepLink } from "../parts/links.js";
import { note, table } from "../parts/table.js";

const SHOWN = 100;
const COLUMNS = [
  { title: "Sweep", kind: "main", cell: (sweep) => named(sweep, sweepLink) },
  STATE,
  USER,
  { title: "Trials", kind: "number", cell: (sweep) => sweep.total },
  AGE,
  { title: "Detail", kind: "detail", cell: outcome },
];

export function sweepsView(page) {
  page.setTitle("Sweeps");
  const draw = async () => {
    const sweeps = await page.api.get("sweeps");
    if (!sweeps.length)
      return note("No sweep yet. Start one with ", h("code", {}, "fetchml sweep"), ".");
    const shown = page.query.has("all") ? sweeps : sweeps.slice(0, SHOWN);
    return [
      table("Sweeps", COLUMNS, shown),
      shown.length < sweeps.length &&
        note(
          `These are the newest ${SHOWN} of ${sweeps.length}. `,
          h("a", { href: addressWith({ all: 1 }) }, "Show all"),
        ),
    ];
  };
  return [h("h1", {}, "Sweeps"), page.live(10, draw)];
}
