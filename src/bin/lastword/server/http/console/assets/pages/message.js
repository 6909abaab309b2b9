// One message, by its queue and offset.

import { messages } from "../api.js";
import { h } from "../dom.js";
import { keyHref, keyViewer, messageDetails } from "../message.js";
import { absent } from "../preview.js";
import { topicHref } from "../route.js";
import { card, empty, link } from "../widgets.js";

export async function messagePage(route, topic) {
  const place = { queue: route.text("queue"), offset: route.text("offset") ?? "0" };
  const [message] = await messages(`${topic.path}/messages`, { ...place, limit: 1 }, route.signal);
  if (!message || BigInt(message.offset) !== BigInt(place.offset)) {
    const next = link(topicHref(topic.name, "messages", place), "See what follows it");
    return empty(`No message is stored at offset ${place.offset}`, next);
  }
  if (message.key === null) {
    const key = card({ title: "Key" }, h("p", { class: "body" }, absent("no key")));
    return [key, messageDetails(topic, message)];
  }
  const latest = link(keyHref(topic, message), "See its key's latest value and history");
  return [
    h(
      "p",
      { class: "lead" },
      `The message at offset ${message.offset} of queue ${message.queue}. `,
      latest,
    ),
    keyViewer(message.key),
    messageDetails(topic, message),
  ];
}
