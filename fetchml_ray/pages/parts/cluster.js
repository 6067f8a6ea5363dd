// What the queue's page and the nodes' page both need to know.

import { summariesOf } from "../api.js";
import { h } from "../dom.js";
import { outsideLink } from "./links.js";
import { notices } from "./table.js";

/** The status, and the running and waiting jobs as summaries with their `slots` or `place`. */
export async function readCluster(api, filters) {
  const [status, lineup] = await Promise.all([api.get("status"), api.get("queue", filters)]);
  const jobs = await summariesOf(
    api,
    [...lineup.running, ...lineup.waiting].map(({ id }) => id),
  );
  const joined = (entries) =>
    entries.filter(({ id }) => jobs.has(id)).map((entry) => ({ ...jobs.get(entry.id), ...entry }));
  return {
    status,
    running: joined(lineup.running),
    waiting: joined(lineup.waiting),
    waitingTotal: lineup.waiting_total,
  };
}

export function troubles(status) {
  return [notices(status.problems, "problem"), notices(status.warnings)];
}

export function otherPages(page, { dashboard_url: dashboard }) {
  return h(
    "p",
    { class: "row" },
    dashboard && outsideLink(page, "Ray's dashboard", `${dashboard}/#/actors`, "fetchml dashboard"),
    outsideLink(page, "MLflow", null, "fetchml mlflow"),
  );
}
