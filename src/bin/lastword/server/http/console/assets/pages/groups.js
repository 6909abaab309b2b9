// All groups, with their lag.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { contains, list } from "../list.js";
import { absent, previewText } from "../preview.js";
import { groupHref, topicHref } from "../route.js";
import { badge, empty, heading, link } from "../widgets.js";

const MAX_TOPICS = 5;

/** The server gives no figure that it cannot count exactly. */
export const countIfKnown = (number) =>
  (number ?? null) === null ? absent("unknown") : count(number);

export function groupState({ lost, idle_since }) {
  if (lost) return badge("lost", "bad");
  return idle_since === null ? badge("in use", "good") : badge("idle");
}

function topicLinks({ topics }) {
  const draw = (topic, index) => [index > 0 && ", ", link(topicHref(topic), topic)];
  const more = topics.length - MAX_TOPICS;
  return [topics.slice(0, MAX_TOPICS).map(draw), more > 0 && ` and ${count(more)} more`];
}

const COLUMNS = [
  {
    title: "Group",
    kind: "key",
    cell: (it) => link(groupHref(it.group), previewText(it.group)),
    sortBy: (it) => it.group,
  },
  { title: "Topics", kind: "text", cell: topicLinks },
  {
    title: "Members",
    kind: "number",
    cell: (it) => countIfKnown(it.member_count),
    sortBy: (it) => it.member_count ?? -1,
  },
  {
    title: "Lag",
    kind: "number",
    cell: (it) => countIfKnown(it.lag),
    sortBy: (it) => it.lag ?? Infinity,
  },
  { title: "State", kind: "state", cell: groupState, sortBy: (it) => groupState(it).textContent },
];

export async function groupsPage(route) {
  const { groups } = await report("groups", { lag: true }, route.signal);
  if (groups.length === 0) {
    const hint = "A group appears here once a consumer has joined it or committed to it.";
    return [heading("Groups"), empty("The store has no groups yet", hint)];
  }
  const matches = (it, filter) => [it.group, ...it.topics].some((name) => contains(name, filter));
  const hint = "Part of a group's or a topic's name";
  const note = h(
    "p",
    { class: "muted" },
    "Lag is the exact number of messages left to read. Gaps do not count.",
  );
  return [
    h("div", { class: "title" }, heading("Groups"), note),
    list(route, { noun: "group", items: groups, columns: COLUMNS, matches, hint }),
  ];
}
