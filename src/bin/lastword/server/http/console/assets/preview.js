// The start of a key, a value or a name, with nothing in it hidden.

import { fromText, toHex, toText } from "./bytes.js";
import { h } from "./dom.js";
import { size } from "./format.js";

export const PREVIEW_BYTES = 200;

/** Characters that are invisible or reorder their neighbours, and spaces at either end. */
const HIDDEN_IN_LINE = /([\p{Cc}\p{Cf}\p{Zl}\p{Zp}]+|^ +| +$)/u;
const HIDDEN_IN_BLOCK = /((?:(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/u;
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t", " ": "␣" };

function escaped(text, hidden) {
  const spell = (it) => SHORT_ESCAPES[it] ?? `\\u{${it.codePointAt(0).toString(16)}}`;
  const mark = (run) => h("span", { class: "escape" }, Array.from(run, spell).join(""));
  return text.split(hidden).map((part, index) => (index % 2 === 1 ? mark(part) : part));
}

/** Text that may have several lines. */
export const visible = (text) => escaped(text, HIDDEN_IN_BLOCK);

/** Stands where there are no bytes to show, and cannot be taken for any. */
export const absent = (word) => h("span", { class: "absent" }, word);

/** One line. `length` is that of the whole, if `bytes` is only its start. */
export function preview(bytes, length = bytes.length) {
  if (length === 0) return absent("empty");
  const start = bytes.subarray(0, PREVIEW_BYTES);
  const isCut = start.length < length;
  const text = toText(start, isCut);
  return h(
    "span",
    { class: "preview" },
    text === null && h("span", { class: "note" }, "hex"),
    h("bdi", { dir: "ltr" }, escaped(text ?? toHex(start), HIDDEN_IN_LINE), isCut && "…"),
    isCut && h("span", { class: "note" }, size(length)),
  );
}

/** A name that a client has chosen. */
export const previewText = (text) => preview(fromText(text));
