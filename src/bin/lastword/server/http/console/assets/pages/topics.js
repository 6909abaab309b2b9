// All topics, with their sizes and health.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count, size } from "../format.js";
import { contains, list } from "../list.js";
import { topicHref } from "../route.js";
import { sizeColumns } from "../segments.js";
import { badge, empty, facts, heading, link } from "../widgets.js";

const health = (it) =>
  it.failing
    ? link(topicHref(it.topic, "queues", { filter: "failing" }), badge("failing", "bad"))
    : badge("no known error", "good");

const COLUMNS = [
  {
    title: "Topic",
    kind: "name",
    cell: (it) => link(topicHref(it.topic), it.topic),
    sortBy: (it) => it.topic,
  },
  { title: "Queues", kind: "number", cell: (it) => count(it.queues), sortBy: (it) => it.queues },
  ...sizeColumns("Stored messages", "Dead, at last estimate"),
  { title: "Health", kind: "state", cell: health, sortBy: (it) => !it.failing },
];

export async function topicsPage(route) {
  const { topics } = await report("topics", {}, route.signal);
  if (topics.length === 0) {
    const command = h("code", {}, "lastword topic create prices");
    return [heading("Topics"), empty("The store has no topics yet", "Make one with ", command)];
  }
  const total = (name) => topics.reduce((sum, topic) => sum + topic[name], 0);
  const totals = facts({
    Queues: count(total("queues")),
    "Stored messages": count(total("messages")),
    Size: size(total("bytes")),
  });
  const matches = (it, filter) => contains(it.topic, filter);
  return [
    h("div", { class: "title" }, heading("Topics"), totals),
    list(route, {
      noun: "topic",
      items: topics,
      columns: COLUMNS,
      matches,
      hint: "Part of a name",
    }),
  ];
}
