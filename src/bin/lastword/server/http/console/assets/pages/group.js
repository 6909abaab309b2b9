// One group: its members, and its offset and lag in each queue.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count, ranges, time } from "../format.js";
import { contains, list } from "../list.js";
import { absent, previewText } from "../preview.js";
import { topicHref } from "../route.js";
import { badge, empty, facts, heading, link, notice, problem } from "../widgets.js";
import { countIfKnown, groupState } from "./groups.js";

const LOST = "This group may have missed a delete. Discard what it has built, and then reset it.";

const nameOrNone = (name) => (name === null ? absent("none") : previewText(name));

const assignment = (member) =>
  Object.entries(member.assignment).map(([topic, queues]) =>
    h("div", {}, `${topic}: ${ranges(queues) || "none"}`),
  );

const MEMBER_COLUMNS = [
  { title: "Member", kind: "key", cell: (it) => previewText(it.member) },
  { title: "Client", kind: "label", cell: (it) => nameOrNone(it.client_id) },
  { title: "Host", kind: "index", cell: (it) => it.host ?? absent("none") },
  { title: "Queues", kind: "text", cell: assignment },
];

function committed({ topic, queue, offset }) {
  if (offset === null) return absent("none");
  return link(topicHref(topic, "messages", { queue, offset }), offset);
}

function queueColumns(queues) {
  const mostLag = queues.reduce((most, queue) => Math.max(most, queue.lag), 1);
  const meter = (it) => {
    if (it.lost) return badge("position lost", "bad");
    const bar = h("div", { class: "meter" });
    bar.style.width = `${(100 * it.lag) / mostLag}%`;
    return it.lag > 0 && bar;
  };
  return [
    {
      title: "Topic",
      kind: "label",
      cell: (it) => link(topicHref(it.topic), it.topic),
      sortBy: (it) => it.topic,
    },
    { title: "Queue", kind: "index", cell: (it) => it.queue, sortBy: (it) => it.queue },
    { title: "Member", kind: "label", cell: (it) => nameOrNone(it.member) },
    { title: "Committed", kind: "number", cell: committed },
    { title: "End", kind: "number", cell: (it) => it.end ?? absent("unknown") },
    {
      title: "Lag",
      kind: "number",
      cell: (it) => countIfKnown(it.lag),
      sortBy: (it) => it.lag ?? Infinity,
    },
    { title: "Behind", kind: "picture", cell: meter, sortBy: (it) => !it.lost },
  ];
}

function matches(it, filter) {
  if (/^\d+$/.test(filter)) return it.queue === Number(filter);
  return contains(it.topic, filter) || contains(it.member ?? "", filter);
}

export async function groupPage(route) {
  const group = await report("groups/-", { name: route.text("name") ?? "" }, route.signal);
  const { members, queues } = group;
  const isKnown = queues.every((queue) => queue.lag !== null);
  const totals = facts({
    State: groupState(group),
    "Idle since (UTC)": group.idle_since !== null && time(group.idle_since),
    Members: count(members.length),
    Lag: countIfKnown(isKnown ? queues.reduce((sum, queue) => sum + queue.lag, 0) : null),
  });
  const hint = "A queue's number, or part of a topic or member";
  return [
    h("div", { class: "title" }, heading(previewText(group.group)), totals),
    group.lost && notice("bad", LOST),
    group.trouble && problem(group.trouble),
    members.length > 0 &&
      list(route, {
        title: "Members",
        noun: "member",
        prefix: "member-",
        items: members,
        columns: MEMBER_COLUMNS,
      }),
    queues.length > 0
      ? list(route, {
          title: "Offsets",
          noun: "queue",
          items: queues,
          columns: queueColumns(queues),
          matches,
          hint,
        })
      : empty("The group has no offsets yet", "They appear once it reads a topic."),
  ];
}
