// The picture of a queue's segments, its sizes, and the state of its compaction.

import { h } from "./dom.js";
import { count, percent, plural, size } from "./format.js";
import { visible } from "./preview.js";
import { badge } from "./widgets.js";

const TONES = {
  clean: "good",
  running: "good",
  due: "good",
  off: "",
  below_ratio: "",
  failing: "bad",
};

const sum = (segments, name) => segments.reduce((total, segment) => total + segment[name], 0);

function part(run) {
  const [bytes, dead] = [sum(run, "bytes"), sum(run, "garbage_bytes")];
  const title = `${plural(run.length, "segment")} from offset ${run[0].start}: ${size(bytes)}, ${percent(dead, bytes)} dead`;
  const shade = h("span", { class: "dead" });
  shade.style.width = `${(100 * dead) / Math.max(bytes, 1)}%`;
  const element = h("span", { class: "live", title }, shade);
  element.style.flexGrow = Math.max(bytes, 1);
  return element;
}

/**
 * A part for each segment, oldest first, or for each run of them if there are more than `maxParts`.
 * Lengths show bytes, on a scale where `fullBytes` fill the width.
 */
export function picture(segments, fullBytes, maxParts) {
  const runLength = Math.max(Math.ceil(segments.length / maxParts), 1);
  const parts = Array.from({ length: Math.ceil(segments.length / runLength) }, (_, index) =>
    part(segments.slice(index * runLength, (index + 1) * runLength)),
  );
  const [bytes, dead] = [sum(segments, "bytes"), sum(segments, "garbage_bytes")];
  const label = `${plural(segments.length, "segment")}, ${percent(dead, bytes)} dead`;
  const element = h("div", { class: "segments", role: "img", "aria-label": label }, parts);
  element.style.width = `${(100 * bytes) / Math.max(fullBytes, 1)}%`;
  return element;
}

export const legend = () =>
  h(
    "span",
    { class: "legend" },
    h("i", { class: "live" }),
    "live",
    h("i", { class: "dead" }),
    "dead, by estimate",
  );

export const stateName = (queue) => queue.compaction.replaceAll("_", " ");

/** The state, whatever else is out of the ordinary, and the server's reason. */
export function why(queue) {
  const tone = queue.trouble ? "bad" : (TONES[queue.compaction] ?? "warn");
  return h(
    "p",
    { class: "why" },
    badge(stateName(queue), tone),
    queue.sealed && badge("sealed"),
    queue.overdue_ms !== null && badge("overdue", "bad"),
    visible(queue.why),
  );
}

/** The columns that topics, queues and segments have in common. */
export const sizeColumns = (messagesTitle = "Messages", deadTitle = "Dead") => [
  {
    title: messagesTitle,
    kind: "number",
    cell: (it) => count(it.messages),
    sortBy: (it) => it.messages,
  },
  { title: "Size", kind: "number", cell: (it) => size(it.bytes), sortBy: (it) => it.bytes },
  {
    title: deadTitle,
    kind: "number",
    cell: (it) => percent(it.garbage_bytes, it.bytes),
    sortBy: (it) => it.garbage_bytes / (it.bytes || 1),
  },
];
