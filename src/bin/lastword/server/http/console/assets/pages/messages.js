// A page of one queue by offset, with its gaps.

import { messages } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { abridge, messageColumns } from "../message.js";
import { go, topicHref } from "../route.js";
import {
  card,
  empty,
  form,
  integerField,
  link,
  orProblem,
  pager,
  row,
  submitButton,
  table,
} from "../widgets.js";

const PAGE_ROWS = 50;
const MAX_OFFSET = 2n ** 64n - 1n;

const following = (message) => BigInt(message.offset) + 1n;

function gapRow(start, end, width) {
  const [first, last] = [BigInt(start), BigInt(end) - 1n];
  if (last < first) return null;
  const text =
    first === last
      ? `gap at offset ${first}`
      : `gap of ${count(last - first + 1n)} offsets: ${first}–${last}`;
  return h("tr", { class: "gap" }, h("td", { colspan: width }, text));
}

/** A page's messages, and their neighbours on either side if there are any. */
async function readPage(route, topic, queue) {
  const read = (params) =>
    messages(`${topic.path}/messages`, { queue, ...params }, route.signal, abridge);
  const [offset, before] = [route.text("offset"), route.text("before")];
  if (offset !== undefined) {
    const [found, [older]] = await Promise.all([
      read({ offset, limit: PAGE_ROWS + 1 }),
      read({ before: offset, limit: 1 }),
    ]);
    return { older, shown: found.slice(0, PAGE_ROWS), newer: found[PAGE_ROWS] };
  }
  const found = await read({ before: before ?? MAX_OFFSET, limit: PAGE_ROWS + 1 });
  const [newer] = found.length > 0 ? await read({ offset: following(found.at(-1)), limit: 1 }) : [];
  return { older: found.at(-PAGE_ROWS - 1), shown: found.slice(-PAGE_ROWS), newer };
}

async function results(route, topic, queue) {
  const { older, shown, newer } = await readPage(route, topic, queue);
  const to = (place) => topicHref(topic.name, "messages", { queue, ...place });
  if (shown.length === 0 && (older || route.text("before") !== undefined)) {
    return empty("No messages here", link(to({}), "Go to the newest"));
  }
  if (shown.length === 0) {
    const fullest = topicHref(topic.name, "queues", { sort: "-Messages" });
    return empty(`Queue ${queue} has no messages`, link(fullest, "See which queues have any"));
  }
  const columns = messageColumns(topic, "offset", "key", "value", "time");
  const firstOffset = topic.queues.find((it) => it.queue === Number(queue))?.first_offset ?? 0;
  const rows = shown.map((message, index) => {
    const previous = shown[index - 1] ?? older;
    const start = previous ? following(previous) : firstOffset;
    return [gapRow(start, message.offset, columns.length), row(columns, message)];
  });
  const controls = pager("page", {
    Oldest: older && to({ offset: 0 }),
    Older: older && to({ before: shown[0].offset }),
    Newer: newer && to({ offset: newer.offset }),
    Newest: newer && to({}),
  });
  const caption = `${plural(shown.length, "message")} at offsets ${shown[0].offset}–${shown.at(-1).offset}`;
  return card({ caption, controls }, table(columns, rows));
}

export async function messagesPage(route, topic) {
  const queue = route.text("queue") ?? topic.queues.find((it) => !it.sealed)?.queue;
  if (queue === undefined) return empty("The topic has no queues");
  const place = form(
    (values) => go(topicHref(topic.name, "messages", values)),
    integerField("Queue", { name: "queue", value: queue, required: true }),
    integerField("From offset", {
      name: "offset",
      value: route.text("offset"),
      placeholder: "newest",
      class: "long",
    }),
    submitButton("Show"),
  );
  return [place, await orProblem(() => results(route, topic, queue))];
}
