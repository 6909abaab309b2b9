// A table that is filtered, sorted and paged in the browser. Only one page is ever drawn.

import { fill, h } from "./dom.js";
import { count, plural } from "./format.js";
import { card, empty, field, form, pager, row, table } from "./widgets.js";

const PAGE_ROWS = 50;

export const contains = (text, part) => text.toLowerCase().includes(part.toLowerCase());

function sorted(items, sortBy, isDescending) {
  const compare = (one, other) => Number(one > other) - Number(one < other);
  const sign = isDescending ? -1 : 1;
  return items.toSorted((one, other) => sign * compare(sortBy(one), sortBy(other)));
}

/**
 * A column with `sortBy` can be sorted. With `matches` there is a filter. `prefix` tells apart the
 * parameters of two lists on one page.
 */
export function list(route, { noun, title, items, columns, matches, hint, legend, prefix = "" }) {
  const [FILTER, SORT, PAGE] = ["filter", "sort", "page"].map((name) => prefix + name);
  const results = h("div");

  function withSortLink(column) {
    if (!column.sortBy) return column;
    const [up, down] = [column.title, `-${column.title}`];
    const order = { [up]: "ascending", [down]: "descending" }[route.text(SORT)];
    // Whoever sorts by a figure looks for the largest.
    const isDown = order ? order === "ascending" : column.kind === "number";
    const href = route.with({ [SORT]: isDown ? down : up, [PAGE]: undefined });
    const id = `${SORT}-${columns.indexOf(column)}`;
    return { ...column, order, header: h("a", { id, href }, column.title) };
  }

  function draw() {
    const filter = route.text(FILTER);
    const headed = columns.map(withSortLink);
    const by = headed.find((column) => column.order);
    const found = filter && matches ? items.filter((item) => matches(item, filter)) : items;
    const all = by ? sorted(found, by.sortBy, by.order === "descending") : found;
    const last = Math.max(Math.ceil(all.length / PAGE_ROWS), 1);
    const page = Math.min(Math.max(Number.parseInt(route.text(PAGE), 10) || 1, 1), last);
    const start = (page - 1) * PAGE_ROWS;
    const rows = all.slice(start, start + PAGE_ROWS).map((item) => row(columns, item));
    const to = (number) => number !== page && route.with({ [PAGE]: number });
    const controls = pager(PAGE, {
      First: to(1),
      Previous: to(Math.max(page - 1, 1)),
      Next: to(Math.min(page + 1, last)),
      Last: to(last),
    });
    const caption = [
      last > 1 && `${count(start + 1)}–${count(start + rows.length)} of `,
      plural(all.length, noun),
      all.length < items.length && `, filtered from ${count(items.length)}`,
      legend,
    ];
    const body =
      rows.length > 0 ? table(headed, rows) : empty(`No ${noun} matches`, "Try another filter.");
    fill(results, card({ title, caption, controls }, body));
  }

  function refilter({ target }) {
    route.replace({ [FILTER]: target.value || undefined, [PAGE]: undefined });
    draw();
  }

  draw();
  if (!matches) return results;
  const input = { type: "search", name: FILTER, value: route.text(FILTER), placeholder: hint };
  const enterResults = () => results.querySelector("tbody a")?.focus();
  return [form(enterResults, field("Filter", { ...input, input: refilter })), results];
}
