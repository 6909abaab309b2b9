// A topic's settings and properties.

import { h } from "../dom.js";
import { duration, size } from "../format.js";
import { previewText } from "../preview.js";
import { badge, card, row, table } from "../widgets.js";

function inUnits(name, value) {
  const format = (name.endsWith(".ms") && duration) || (name.endsWith(".bytes") && size);
  return format && /^[1-9]\d*$/.test(value) && h("span", { class: "muted" }, format(value));
}

/** The values whose names are in `set` are marked. */
function pairs(bar, values, set = []) {
  const cell = ([name, value]) => [
    previewText(value),
    inUnits(name, value),
    set.includes(name) && badge("set", "good"),
  ];
  const columns = [
    { title: "Name", kind: "key", cell: ([name]) => previewText(name) },
    { title: "Value", kind: "value", cell },
  ];
  const rows = Object.entries(values).map((entry) => row(columns, entry));
  return rows.length > 0 && card(bar, table(columns, rows));
}

export async function settingsPage(_route, topic) {
  const command = h("code", {}, "lastword topic alter");
  const caption = h("span", {}, "Defaults, unless marked as set. Change them with ", command);
  return [
    pairs({ title: "Settings", caption }, topic.settings, topic.set),
    pairs({ title: "Properties" }, topic.properties),
  ];
}
