// A job's metrics, as curves.

import { h } from "../dom.js";
import { isFinal, pairs } from "../format.js";
import { curveCharts, curveReader } from "../parts/curves.js";
import { facts, note } from "../parts/table.js";

export function metricsTab(page, job) {
  const curvesOf = curveReader(page.api);
  const draw = async () => {
    const charts = curveCharts(page, [{ curves: await curvesOf(job()), kind: "series-0" }]);
    return [
      facts([["Last values", pairs(job().metrics)]]),
      charts ??
        note(
          "It has reported no curve. ",
          h("code", {}, "--pattern 'loss=loss: (\\S+)'"),
          " reads one from a job's log.",
        ),
    ];
  };
  return page.live(4, draw, () => isFinal(job()));
}
