// The columns that lists of jobs share.

import { addressOf } from "../address.js";
import { h } from "../dom.js";
import { clock, resources, since } from "../format.js";
import { badge, isHidden, named } from "./links.js";

export const JOB = {
  title: "Job",
  kind: "main",
  cell: (job) => [named(job), trial(job), tags(job)],
};
export const STATE = { title: "State", kind: "plain", cell: (job) => badge(job.state) };
export const USER = { title: "User", cell: (job) => job.user };
export const QUEUE = { title: "Queue", cell: (job) => job.queue };
export const RESOURCES = { title: "Resources", cell: (job) => resources(job.resources) };
export const AGE = {
  title: "Age",
  kind: "number",
  cell: ({ submitted_at: at }) => h("time", { datetime: at, title: clock(at) }, since(at)),
};
export const TIME = {
  title: "Time",
  kind: "number",
  cell: (job) => since(job.started_at, job.finished_at),
};

function trial(job) {
  const href = addressOf(`sweeps/${job.sweep}`);
  return job.sweep && !isHidden(job) && [" ", h("a", { class: "tag", href }, `trial ${job.trial}`)];
}

export function tags(job) {
  const link = (tag) => [" ", h("a", { class: "tag", href: addressOf("jobs", { tag }) }, tag)];
  return (job.tags ?? []).map(link);
}
