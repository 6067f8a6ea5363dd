// A sweep's plots, as `Sweep.plot` has them: curves, the best so far, and the metric by parameter.

import { h } from "../dom.js";
import { counted, own } from "../format.js";
import { choiceAxis, linearAxis, logAxis } from "../parts/axis.js";
import { chart, legend } from "../parts/chart.js";
import { curveChart, curveReader, scaleLinks, valueAxis } from "../parts/curves.js";
import { note } from "../parts/table.js";

/** Each curve takes a request. */
const MAX_CURVES = 16;
const GROUPS = new Map([
  ["series-1", "best"],
  ["series-0", "finished"],
  ["series-2", "running"],
  ["faint", "stopped early"],
]);

/** Returns a function that draws the plots of a sweep as it is now. */
export function sweepPlotter(page) {
  let curvesOf = null;
  return async (sweep) => {
    const { metric, mode, space } = sweep.options;
    if (!metric) return note("Plots need a sweep with a ", h("code", {}, "metric"), ".");
    const trials = sweep.trials
      .filter((trial) => trial.state !== "failed" && Number.isFinite(own(trial.metrics, metric)))
      .map((trial, rank) => ({
        ...trial,
        value: trial.metrics[metric],
        kind: groupOf(trial, rank),
        name: `trial ${trial.trial}`,
      }));
    if (!trials.length) return note(`No trial has reported ${metric} so far.`);

    curvesOf ??= curveReader(page.api, { name: metric, points: 200 });
    const runs = [];
    for (const trial of trials.slice(0, MAX_CURVES))
      runs.unshift({ ...trial, curves: await curvesOf(trial) });

    const y = valueAxis(
      page,
      trials.map((trial) => trial.value),
    );
    const dots = (across) =>
      trials.toReversed().map((trial) => ({
        kind: trial.kind,
        name: trial.name,
        dots: true,
        points: [[across(trial), trial.value]],
      }));
    const byParameter = ([name, dimension]) => {
      const across = (trial) => own(trial.params, name);
      return chart({
        title: `${metric} by ${name}`,
        xTitle: name,
        x: parameterAxis(dimension, trials.map(across)),
        y,
        series: dots(across),
      });
    };
    const left = sweep.trials.length - trials.length;
    return [
      h(
        "div",
        { class: "spread wrapping" },
        legend([...GROUPS].filter(([kind]) => trials.some((trial) => trial.kind === kind))),
        scaleLinks(page),
      ),
      h(
        "div",
        { class: "charts" },
        curveChart(
          page,
          metric,
          runs,
          `Curves of ${metric}`,
          trials.length > MAX_CURVES && `The best ${MAX_CURVES} of ${trials.length} trials.`,
        ),
        chart({
          title: "Best so far",
          xTitle: "trial",
          x: linearAxis(
            trials.map((trial) => trial.trial),
            { whole: true },
          ),
          y,
          series: [bestSoFar(trials, Math[mode]), ...dots((trial) => trial.trial)],
        }),
        Object.entries(space).map(byParameter),
      ),
      left > 0 &&
        note(
          `The plots leave out ${counted(left, "trial")} that failed, or with no value of ${metric}.`,
        ),
    ];
  };
}

function groupOf(trial, rank) {
  if (!trial.finished_at) return "series-2";
  if (rank === 0) return "series-1";
  return trial.reason === "early_stopped" ? "faint" : "series-0";
}

function bestSoFar(trials, better) {
  const points = [];
  for (const { trial, value } of trials.toSorted((a, b) => a.trial - b.trial)) {
    const before = points.at(-1)?.[1] ?? value;
    points.push([trial, before], [trial, better(before, value)]);
  }
  return { kind: "series-1", name: "best so far", points };
}

function parameterAxis(dimension, values) {
  if (dimension.values) return choiceAxis(dimension.values);
  return dimension.loguniform
    ? logAxis(values)
    : linearAxis(values, { whole: Boolean(dimension.integer) });
}
