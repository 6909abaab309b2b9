// One key: its latest message, and its history.

import { decodeMessage, messages, report } from "../api.js";
import { h } from "../dom.js";
import { plural, time } from "../format.js";
import { abridge, keyViewer, messageColumns, messageDetails } from "../message.js";
import { go } from "../route.js";
import { card, empty, form, integerField, notice, orProblem, row, table } from "../widgets.js";
import { searchForm } from "./table.js";

const FIRST_HISTORY_ROWS = 50;
const MAX_HISTORY_ROWS = 3200;

const ifAbsent = (substitute) => (error) => {
  if (error.isKeyAbsent) return substitute;
  throw error;
};

function historyCard(route, topic, history, limit) {
  const columns = messageColumns(topic, "offset", "value", "queue", "time");
  const rows = history.slice(0, limit).map((message) => row(columns, message));
  const hasMore = history.length > limit;
  const stored = plural(rows.length, "stored message");
  const caption = hasMore ? `The newest ${stored}` : `${stored}, newest first`;
  const ending = hasMore ? [h("code", {}, "lastword history"), " prints all"] : "that is all";
  const controls =
    hasMore && limit < MAX_HISTORY_ROWS
      ? h("a", { id: "more", href: route.with({ limit: limit * 4 }) }, "Show older ones")
      : limit > FIRST_HISTORY_ROWS &&
        h("span", { id: "more", tabindex: -1, class: "muted" }, ending);
  return card({ title: "History", caption, controls }, table(columns, rows));
}

function whyAbsent({ value, expires }) {
  if (value === null) return "This key has no value: its latest message is a tombstone.";
  if (expires !== undefined) return `This key has no value: it expired at ${time(expires)} UTC.`;
  return "This key has no value.";
}

async function details(route, topic, key) {
  const params = { key, queue: route.text("queue") };
  const asked = Number.parseInt(route.text("limit"), 10) || FIRST_HISTORY_ROWS;
  const limit = Math.min(Math.max(asked, 1), MAX_HISTORY_ROWS);
  const [latest, history] = await Promise.all([
    report(`${topic.path}/lookup`, params, route.signal).then(decodeMessage, ifAbsent(null)),
    messages(`${topic.path}/history`, { ...params, limit: limit + 1 }, route.signal, abridge).catch(
      ifAbsent([]),
    ),
  ]);
  if (!latest && history.length === 0) {
    return empty("No message has this key", "It was never written, or it was deleted and is gone.");
  }
  return [
    latest ? messageDetails(topic, latest) : notice("warn", whyAbsent(history[0])),
    historyCard(route, topic, history, limit),
  ];
}

export async function keyPage(route, topic) {
  const key = route.bytes("key") ?? new Uint8Array();
  const queueForm = form(
    ({ queue }) => go(route.with({ queue })),
    integerField("Queue", { name: "queue", value: route.text("queue"), placeholder: "any" }),
    h("button", { id: "choose-queue" }, "Look there"),
  );
  return [
    searchForm(route, topic, key),
    topic.isManual && queueForm,
    keyViewer(key),
    await orProblem(() => details(route, topic, key)),
  ];
}
