// A cluster's nodes, and each queue's leader, replicas and lag.

import { report } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { contains, list } from "../list.js";
import { absent } from "../preview.js";
import { topicHref } from "../route.js";
import { badge, empty, facts, heading, link, notice } from "../widgets.js";

const TONES = { sound: "", copying: "warn", down: "bad", lost: "bad" };

const spaced = (parts) => parts.filter(Boolean).flatMap((part, index) => [index > 0 && " ", part]);

const number = (title, figure) => ({
  title,
  kind: "number",
  cell: (it) => (figure(it) === null ? absent("unknown") : count(figure(it))),
  sortBy: (it) => figure(it) ?? -1,
});

const address = (title, name) => ({
  title,
  kind: "text",
  cell: (it) => it[name] ?? absent("none"),
});

const nodeColumns = (controller) => [
  { title: "Node", kind: "name", cell: (it) => String(it.node), sortBy: (it) => it.node },
  address("For peers", "address"),
  address("For Kafka", "kafka"),
  address("For HTTP", "http"),
  number("Replicas", (it) => it.replicas),
  number("Leaders", (it) => it.leaders),
  {
    title: "State",
    kind: "state",
    cell: (it) =>
      spaced([
        it.up ? badge("up", "good") : badge("down", "bad"),
        it.node === controller && badge("controller"),
        it.leaving && badge("leaving", "warn"),
      ]),
  },
];

function replica({ node, state }) {
  return badge(state === "sound" ? String(node) : `${node} ${state}`, TONES[state]);
}

/** That of the replica that is furthest behind, among those whose lag is known. */
function lag({ replicas }) {
  const known = replicas.map((it) => it.lag).filter((it) => it !== null);
  return known.length > 0 ? Math.max(...known.map(Number)) : null;
}

/** The gravest comes first. */
function troubles(queue) {
  const all = [
    queue.leader === null && ["no leader", "bad"],
    queue.short_of_replicas && ["short of replicas", "warn"],
    queue.moving_to && [`moving to ${queue.moving_to.join(", ")}`],
  ];
  return all.filter(Boolean);
}

function health(queue) {
  const badges = troubles(queue).map((it) => badge(...it));
  return badges.length > 0 ? spaced(badges) : badge("ok", "good");
}

const QUEUE_COLUMNS = [
  {
    title: "Topic",
    kind: "name",
    cell: (it) => link(topicHref(it.topic), it.topic),
    sortBy: (it) => it.topic,
  },
  number("Queue", (it) => it.queue),
  {
    title: "Leader",
    kind: "number",
    cell: (it) => (it.leader === null ? absent("none") : String(it.leader)),
    sortBy: (it) => it.leader ?? -1,
  },
  number("Epoch", (it) => it.epoch),
  { title: "On nodes", kind: "text", cell: (it) => spaced(it.replicas.map(replica)) },
  number("End", (it) => it.end),
  number("Lag", lag),
  { title: "Health", kind: "state", cell: health, sortBy: (it) => -troubles(it).length },
];

function queueList(route, queues) {
  const matches = (it, filter) =>
    [it.topic, ...troubles(it).map(([text]) => text)].some((text) => contains(text, filter));
  const hint = "Part of a topic's name, or of a trouble";
  const columns = QUEUE_COLUMNS;
  return list(route, { noun: "queue", title: "Queues", items: queues, columns, matches, hint });
}

export async function clusterPage(route) {
  const status = await report("cluster", {}, route.signal).catch((error) => {
    if (error.kind !== "invalid_input") throw error;
  });
  if (!status) {
    const flags = h("code", {}, "--node-id and --peers");
    return [heading("Cluster"), empty("This is a single node", "A cluster's nodes take ", flags)];
  }
  const totals = facts({
    "As seen by": `node ${status.node}`,
    "With no leader": count(status.leaderless),
    "Short of replicas": count(status.short_of_replicas),
    Moving: count(status.moving),
  });
  const cutOff = `Node ${status.node} reaches no majority, so this is what it last knew.`;
  const columns = nodeColumns(status.controller);
  return [
    h("div", { class: "title" }, heading("Cluster"), totals),
    !status.has_majority && notice("bad", cutOff),
    list(route, { noun: "node", title: "Nodes", items: status.nodes, columns, prefix: "node-" }),
    status.queues.length > 0 && queueList(route, status.queues),
  ];
}
