// The latest message of each live key, in the order of the keys.

import { messages } from "../api.js";
import { fromHex, fromText, toHex, toText } from "../bytes.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { abridge, messageColumns } from "../message.js";
import { go, topicHref } from "../route.js";
import {
  card,
  empty,
  field,
  form,
  link,
  orProblem,
  pager,
  row,
  submitButton,
  table,
} from "../widgets.js";

const PAGE_ROWS = 50;

/** The form that searches by prefix, or opens one key. It starts with `bytes` in it. */
export function searchForm(route, topic, bytes = new Uint8Array()) {
  const text = toText(bytes);
  // An input would drop or hide these characters.
  const isHex = route.text("hex") !== undefined || text === null || /[\p{Cc}\p{Cf}]/u.test(text);
  const exact = h("button", { id: "exact" }, "Exact key");
  const element = form(
    ({ search = "", hex }, button) => {
      const typed = hex ? fromHex(search) : fromText(search);
      if (typed === null) {
        element.elements.search.setCustomValidity("Type pairs of hex digits, such as 00 ff 1a.");
        element.reportValidity();
      } else if (button === exact) {
        go(topicHref(topic.name, "key", { key: typed, hex }));
      } else {
        go(topicHref(topic.name, "table", { prefix: typed.length > 0 ? typed : undefined, hex }));
      }
    },
    field("Key", {
      type: "search",
      name: "search",
      value: isHex ? toHex(bytes) : text,
      placeholder: "A prefix, or a whole key",
    }),
    field("Hex", { type: "checkbox", name: "hex", value: true, checked: isHex }),
    submitButton("Search prefix"),
    exact,
  );
  element.addEventListener("input", () => element.elements.search.setCustomValidity(""));
  return element;
}

async function results(route, topic) {
  const [prefix, after, before] = ["prefix", "after", "before"].map((name) => route.bytes(name));
  const reverse = route.text("reverse") === "true";
  const read = (range) =>
    messages(`${topic.path}/keys`, { prefix, ...range }, route.signal, abridge);
  const found = await read({ after, before, reverse, limit: PAGE_ROWS + 1 });
  // The last key shows that there are more. Under manual routing it may have several rows, which
  // must stay on one page.
  const isLastKey = ({ key }) => {
    const last = found.at(-1).key;
    return key.length === last.length && key.every((byte, index) => byte === last[index]);
  };
  const isFull = found.length > PAGE_ROWS;
  const shown = isFull && !isLastKey(found[0]) ? found.slice(0, found.findIndex(isLastKey)) : found;
  if (reverse) shown.reverse();

  const to = (range) =>
    route.with({ after: undefined, before: undefined, reverse: undefined, ...range });
  if (shown.length === 0) {
    if (after || before) return empty("No more keys", link(to({}), "Go to the first page"));
    if (prefix)
      return empty(
        "No live key has this prefix",
        "A deleted key may still have a history: try Exact key.",
      );
    const log = link(topicHref(topic.name, "messages"), "Messages");
    return empty(
      "The table has no live keys",
      "Tombstones, and messages with no key, are under ",
      log,
      ".",
    );
  }
  const hasPrevious = reverse ? isFull : after !== undefined;
  const hasNext = reverse ? before !== undefined : isFull;
  const controls = pager("page", {
    First: hasPrevious && to({}),
    Previous: hasPrevious && to({ before: shown[0].key, reverse: true }),
    Next: hasNext && to({ after: shown.at(-1).key }),
    Last: hasNext && to({ reverse: true }),
  });
  const caption = `${plural(shown.length, "live key")}${controls ? " on this page" : ""}`;
  const columns = messageColumns(topic, "key", "value", "queue", "offset", "time");
  const rows = shown.map((message) => row(columns, message));
  return card({ caption, controls }, table(columns, rows));
}

export async function tablePage(route, topic) {
  return [
    searchForm(route, topic, route.bytes("prefix")),
    await orProblem(() => results(route, topic)),
  ];
}
