// What all pages of a topic share: its name, its totals and its tabs.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count, size } from "../format.js";
import { topicHref } from "../route.js";
import { empty, facts, heading, link, notice, orProblem } from "../widgets.js";
import { keyPage } from "./key.js";
import { messagePage } from "./message.js";
import { messagesPage } from "./messages.js";
import { queuePage } from "./queue.js";
import { queuesPage } from "./queues.js";
import { settingsPage } from "./settings.js";
import { tablePage } from "./table.js";
import { tailPage } from "./tail.js";

/** Each tab's pages. It leads to the first. */
const TABS = {
  Table: { table: tablePage, key: keyPage },
  Messages: { messages: messagesPage, message: messagePage },
  Tail: { tail: tailPage },
  Queues: { queues: queuesPage, queue: queuePage },
  Settings: { settings: settingsPage },
};

/** `meanwhile` takes what to show if the page is slow, so that the other tabs can be reached. */
export async function topicPage(route, meanwhile) {
  const [, name, asked] = route.parts;
  // Nothing in a link may lead a request to another path.
  if (!/^(?!\.\.?$)[\w.-]+$/.test(name)) throw new Error("no topic can have that name");
  const path = `topics/${name}`;
  const [description, { topics }] = await Promise.all([
    report(path, {}, route.signal),
    report("topics", {}, route.signal),
  ]);
  const topic = { ...description, name, path, isManual: description.settings.routing === "manual" };
  // A topic that is never compacted is a log first, and its table may take long to read.
  const page = asked || (topic.settings["cleanup.policy"] === "delete" ? "messages" : "table");
  const current = Object.values(TABS).find((pages) => Object.hasOwn(pages, page));
  if (!current) throw new Error("there is no such page");
  const summary = topics.find((it) => it.topic === name);
  const totals = facts({
    Policy: topic.settings["cleanup.policy"],
    Queues: count(topic.queues.length),
    "Stored messages": summary && count(summary.messages),
    Size: summary && size(summary.bytes),
  });
  const tab = ([title, pages]) => {
    const href = topicHref(name, Object.keys(pages)[0]);
    return h("a", { id: `tab-${title}`, href, "aria-current": pages === current }, title);
  };
  const failing = link(topicHref(name, "queues", { filter: "failing" }), "See which, and why");
  const frame = [
    h("div", { class: "title" }, heading(name), totals),
    h("nav", { class: "tabs", "aria-label": "Topic" }, Object.entries(TABS).map(tab)),
    summary?.failing && notice("bad", "A queue of this topic is failing. ", failing),
  ];
  meanwhile([frame, empty("Reading…")]);
  return [frame, await orProblem(() => current[page](route, topic))];
}
