// What happened to a job and why.

import { jobPath } from "../api.js";
import { clock, isFinal } from "../format.js";
import { table } from "../parts/table.js";

const COLUMNS = [
  { title: "Time", kind: "plain moment", cell: (event) => clock(event.at) },
  { title: "Event", kind: "plain", cell: (event) => event.kind.replaceAll("_", " ") },
  { title: "Attempt", kind: "number", cell: (event) => event.attempt },
  { title: "Node", cell: (event) => event.node },
  { title: "What happened", kind: "detail lines", cell: (event) => event.message },
];

export function eventsTab(page, job) {
  const draw = async () =>
    table("Events", COLUMNS, await page.api.get(jobPath(job().id, "events")), { key: () => null });
  return page.live(3, draw, () => isFinal(job()));
}
