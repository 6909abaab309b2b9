// One queue: its figures, its lineage and each of its segments.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count, percent, size } from "../format.js";
import { list } from "../list.js";
import { previewText } from "../preview.js";
import { groupHref, topicHref } from "../route.js";
import { legend, picture, sizeColumns, why } from "../segments.js";
import { card, facts, link, notice, problem } from "../widgets.js";

const MAX_PARTS = 100;

function figures(topic, queue) {
  const { parents = [], children = [] } = topic.queues.find((it) => it.queue === queue.queue) ?? {};
  const links = (numbers) =>
    numbers.length > 0 &&
    numbers.map((it, index) => [
      index > 0 && ", ",
      link(topicHref(topic.name, "queue", { queue: it }), it),
    ]);
  const group = queue.held_by_group;
  return facts({
    "Stored messages": count(queue.messages),
    "Of which tombstones": count(queue.tombstones),
    "Start offset": queue.start,
    "End offset": queue.end,
    "Readable below": queue.last_stable < queue.end && queue.last_stable,
    Size: size(queue.bytes),
    Dead: `${size(queue.garbage_bytes)} (${percent(queue.garbage_bytes, queue.bytes)})`,
    Index: size(queue.index_bytes),
    Parents: links(parents),
    Children: links(children),
    "Held by group": group !== null && link(groupHref(group), previewText(group)),
  });
}

export async function queuePage(route, topic) {
  const { queues } = await report(`${topic.path}/stats`, { segments: true }, route.signal);
  const queue = queues.find((it) => String(it.queue) === route.text("queue"));
  if (!queue) throw new Error("the topic has no such queue");
  const segments = queue.segment_list ?? [];
  const fullBytes = segments.reduce((most, segment) => Math.max(most, segment.bytes), 0);
  const messagesAt = (offset) => topicHref(topic.name, "messages", { queue: queue.queue, offset });
  const columns = [
    {
      title: "From offset",
      kind: "index",
      cell: (it) => link(messagesAt(it.start), it.start),
      sortBy: (it) => it.start,
    },
    { title: "Segment", kind: "picture", cell: (it) => picture([it], fullBytes, 1) },
    ...sizeColumns(),
  ];
  const overview = card(
    {
      title: `Queue ${queue.queue}`,
      caption: legend(),
      controls: link(messagesAt(), "Newest messages"),
    },
    h("div", { class: "body large" }, picture(segments, queue.bytes, MAX_PARTS), why(queue)),
    figures(topic, queue),
  );
  return [
    queue.trouble && problem(queue.trouble),
    queue.set_aside.length > 0 &&
      notice("warn", `A repair has set aside ${queue.set_aside.join(", ")}`),
    overview,
    segments.length > 0 &&
      list(route, { title: "Segments", noun: "segment", items: segments, columns }),
  ];
}
