// Each queue's live and dead bytes, and why it is not more compacted.

import { report } from "../api.js";
import { h } from "../dom.js";
import { contains, list } from "../list.js";
import { visible } from "../preview.js";
import { topicHref } from "../route.js";
import { legend, picture, sizeColumns, stateName, why } from "../segments.js";
import { empty, link } from "../widgets.js";

const MAX_PARTS = 40;

function matches(queue, filter) {
  if (/^\d+$/.test(filter)) return queue.queue === Number(filter);
  const words = [
    stateName(queue),
    queue.why,
    queue.sealed ? "sealed" : "",
    queue.trouble ? "failing" : "",
  ];
  return words.some((text) => contains(text, filter));
}

export async function queuesPage(route, topic) {
  const { queues } = await report(`${topic.path}/stats`, { segments: true }, route.signal);
  if (queues.length === 0) return empty("The topic has no queues");
  const fullBytes = queues.reduce((most, queue) => Math.max(most, queue.bytes), 0);
  const segments = (it) => [
    picture(it.segment_list ?? [], fullBytes, MAX_PARTS),
    why(it),
    it.trouble && !it.why.includes(it.trouble) && h("p", { class: "why" }, visible(it.trouble)),
  ];
  const columns = [
    {
      title: "Queue",
      kind: "index",
      cell: (it) => link(topicHref(topic.name, "queue", { queue: it.queue }), it.queue),
      sortBy: (it) => it.queue,
    },
    { title: "Segments", kind: "picture", cell: segments },
    ...sizeColumns(),
  ];
  const hint = "A queue's number, or part of a state or reason";
  return list(route, { noun: "queue", items: queues, columns, matches, hint, legend: legend() });
}
