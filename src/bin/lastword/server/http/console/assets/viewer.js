// A whole key or value, as JSON, text or hex. A long one is drawn a part at a time.

import { toHex, toText } from "./bytes.js";
import { fill, h } from "./dom.js";
import { plural, size } from "./format.js";
import { absent, visible } from "./preview.js";

const PIECE_LENGTH = 256;
const MAX_STEP_LENGTH = 512 << 10;
const MAX_JSON_LENGTH = 4 << 20;
const MAX_INDENT = 32;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s{}[\],]+/g;

function* textPieces(text, kind) {
  for (let start = 0, end = 0; start < text.length; start = end) {
    end = start + PIECE_LENGTH;
    // A surrogate pair stays in one piece.
    if (text.codePointAt(end - 1) > 0xffff) end++;
    yield { text: text.slice(start, end), kind };
  }
}

function* hexPieces(bytes) {
  const step = PIECE_LENGTH / 4;
  for (let start = 0; start < bytes.length; start += step) {
    yield { text: `${toHex(bytes.subarray(start, start + step))} ` };
  }
}

/** Changes only the space between tokens, so big numbers and repeated names stay as they are. */
function* jsonPieces(json) {
  let depth = 0;
  const newline = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  for (const [token, colon] of json.matchAll(JSON_TOKEN)) {
    if (token === "{" || token === "[") {
      depth++;
      yield { text: token + newline() };
    } else if (token === "}" || token === "]") {
      depth--;
      yield { text: newline() + token };
    } else if (token === ",") {
      yield { text: token + newline() };
    } else if (colon) {
      yield* textPieces(token.slice(0, -colon.length), "json-name");
      yield { text: ": " };
    } else {
      yield* textPieces(token, token.startsWith('"') ? "json-string" : "json-literal");
    }
  }
}

function isJson(text) {
  if (text.length > MAX_JSON_LENGTH || !/^\s*[{[]/.test(text)) return false;
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

function gradually(pieces, firstLength) {
  const block = h("pre", { tabindex: -1 });
  const more = h("button", { type: "button", click: () => draw() }, "Show more");
  let next = pieces.next();
  let stepLength = firstLength;
  function draw() {
    for (let drawn = 0; drawn < stepLength && !next.done; next = pieces.next()) {
      block.append(h("span", { class: next.value.kind }, visible(next.value.text)));
      drawn += next.value.text.length;
    }
    stepLength = Math.min(stepLength * 16, MAX_STEP_LENGTH);
    if (next.done && document.activeElement === more) block.focus({ preventScroll: true });
    more.hidden = next.done;
  }
  draw();
  return [block, more];
}

/** At first it shows about `firstLength` characters. */
export function viewer(title, bytes, firstLength) {
  const text = toText(bytes);
  const forms = [
    text !== null && isJson(text) && ["JSON", () => jsonPieces(text)],
    text !== null && ["Text", () => textPieces(text)],
    ["Hex", () => hexPieces(bytes)],
  ].filter(Boolean);
  const body = h("div", { class: "body" }, absent("empty"));
  const buttons = forms.map(([name], index) =>
    h("button", { type: "button", click: () => choose(index) }, name),
  );
  function choose(chosen) {
    for (const [index, button] of buttons.entries()) button.ariaPressed = index === chosen;
    fill(body, gradually(forms[chosen][1](), firstLength));
  }
  if (bytes.length > 0) choose(0);
  const exact = plural(bytes.length, "byte");
  return h(
    "section",
    { class: "card", "aria-label": title },
    h(
      "div",
      { class: "bar" },
      h("h2", {}, title),
      h(
        "span",
        { class: "caption" },
        bytes.length < 1024 ? exact : `${size(bytes.length)} (${exact})`,
      ),
      bytes.length > 0 && h("div", { class: "joined" }, buttons),
    ),
    body,
  );
}
