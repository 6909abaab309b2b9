// Messages in a table, and one in full.

import { h } from "./dom.js";
import { plural, time } from "./format.js";
import { absent, PREVIEW_BYTES, preview, previewText } from "./preview.js";
import { topicHref } from "./route.js";
import { viewer } from "./viewer.js";
import { badge, card, facts, link, row, table } from "./widgets.js";

/** Keeps only what a row shows, so that a page of large values takes little memory. */
export function abridge({ queue, offset, timestamp, expires, key, value }) {
  const start = value?.slice(0, PREVIEW_BYTES) ?? null;
  return { queue, offset, timestamp, expires, key, value: start, valueLength: value?.length };
}

/** Under manual routing each queue is its own table, so a key needs its queue. */
export const keyHref = (topic, { key, queue }) =>
  topicHref(topic.name, "key", { key, queue: topic.isManual ? queue : undefined });

export const messageHref = (topic, { queue, offset }) =>
  topicHref(topic.name, "message", { queue, offset });

/** The named columns, for abridged messages. */
export function messageColumns(topic, ...names) {
  const all = {
    key: {
      title: "Key",
      kind: "key",
      cell: (it) => (it.key ? link(keyHref(topic, it), preview(it.key)) : absent("no key")),
    },
    value: {
      title: "Value",
      kind: "value",
      cell: (it) => (it.value ? preview(it.value, it.valueLength) : badge("tombstone", "warn")),
    },
    queue: { title: "Queue", kind: "number", cell: (it) => it.queue },
    offset: {
      title: "Offset",
      kind: "number",
      cell: (it) => link(messageHref(topic, it), it.offset),
    },
    time: { title: "Time (UTC)", kind: "time", cell: (it) => time(it.timestamp) },
  };
  return names.map((name) => all[name]);
}

/** A header that is too long for its row opens to its whole. */
function headerPart(title, bytes) {
  const SHORT_BYTES = 24;
  if (bytes === null) return absent("null");
  if (bytes.length <= SHORT_BYTES) return preview(bytes);
  const toggle = ({ target }) => target.append(viewer(title, bytes, 1024));
  const details = h("details", {}, h("summary", {}, preview(bytes)));
  details.addEventListener("toggle", toggle, { once: true });
  return details;
}

function headerTable(headers) {
  const columns = [
    { title: "Name", kind: "key", cell: ([name]) => headerPart("Header name", name) },
    { title: "Value", kind: "value", cell: ([, value]) => headerPart("Header value", value) },
  ];
  const rows = headers.map((header) => row(columns, header));
  return card({ title: "Headers", caption: plural(rows.length, "header") }, table(columns, rows));
}

export const keyViewer = (key) => viewer("Key", key, 256);

/** All of a message but its key. */
export function messageDetails(topic, { queue, offset, timestamp, value, tag, headers, expires }) {
  const about = facts({
    Queue: link(topicHref(topic.name, "queue", { queue }), queue),
    Offset: link(topicHref(topic.name, "messages", { queue, offset }), offset),
    "Time (UTC)": time(timestamp),
    "Expires (UTC)": expires !== undefined && time(expires),
    Tag: tag !== undefined && previewText(tag),
  });
  const tombstone = h("p", { class: "body" }, badge("tombstone", "warn"), " It deletes its key.");
  const content = value ? viewer("Value", value, 4096) : card({ title: "Value" }, tombstone);
  content.append(about);
  return [content, headers.length > 0 && headerTable(headers)];
}
