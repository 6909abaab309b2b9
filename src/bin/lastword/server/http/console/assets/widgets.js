// Tables, pagers, forms and notices. A control has an id so that it keeps the focus in a new view.

import { h } from "./dom.js";
import { visible } from "./preview.js";

export const link = (href, ...content) => h("a", { href }, content);

export const heading = (...content) => h("h1", { tabindex: -1 }, content);

/** The tone is `good`, `warn`, `bad`, or none. */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

export const notice = (tone, ...content) => h("p", { class: `notice ${tone}` }, content);

export const problem = (text) => h("p", { class: "notice bad", role: "alert" }, visible(text));

/** What `make` resolves to, or else its error, so that the rest of the page stays. */
export const orProblem = (make) => make().catch((error) => problem(error.message));

export const empty = (title, ...hint) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, hint));

/** Named figures. Those that are undefined or false are left out. */
export function facts(entries) {
  const given = Object.entries(entries).filter(([, value]) => ![undefined, false].includes(value));
  const fact = ([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value));
  return h("dl", { class: "facts" }, given.map(fact));
}

export function card({ title, caption, controls }, ...content) {
  const bar = h(
    "div",
    { class: "bar" },
    title && h("h2", {}, title),
    h("span", { class: "caption" }, caption),
    controls,
  );
  return h("section", { class: "card", "aria-label": title }, bar, content);
}

/** A column has a `title`, a `cell` that draws an item, and a `kind` that the style sheet knows. */
export function row(columns, item) {
  const draw = ({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, cell(item));
  return h("tr", {}, columns.map(draw));
}

export function table(columns, rows) {
  const draw = ({ title, kind, header, order }) =>
    h("th", { class: kind, scope: "col", "aria-sort": order }, header ?? title);
  return h("table", {}, h("thead", {}, h("tr", {}, columns.map(draw))), h("tbody", {}, rows));
}

/** Links by name. One with no address leads nowhere, and is dimmed, but can keep the focus. */
export function pager(id, links) {
  if (!Object.values(links).some(Boolean)) return null;
  const draw = ([name, href]) =>
    h(
      href ? "a" : "span",
      { id: `${id}-${name}`, href: href || null, tabindex: href ? null : -1 },
      name,
    );
  return h("nav", { class: "joined", "aria-label": "Pages" }, Object.entries(links).map(draw));
}

export function field(label, attributes) {
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  const input = h("input", { ...plain, id: `field-${attributes.name}`, ...attributes });
  return h("label", { class: attributes.type }, h("span", {}, label), input);
}

/** Its input is text, since one of type `number` would round a large offset. */
export const integerField = (label, attributes) =>
  field(label, { inputmode: "numeric", pattern: "[0-9]+", title: "A whole number", ...attributes });

/** `submit` gets the fields' values, undefined for an empty one, and the button that was pressed. */
export function form(submit, ...content) {
  const listener = (event) => {
    event.preventDefault();
    const values = Array.from(new FormData(event.target)).filter(([, value]) => value !== "");
    submit(Object.fromEntries(values), event.submitter);
  };
  return h("form", { submit: listener }, content);
}

export const submitButton = (text) => h("button", { id: "submit", class: "primary" }, text);
