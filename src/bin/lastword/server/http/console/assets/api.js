// Requests and their errors. Addresses are relative, so that a proxy may put a prefix before them.

import { fromBase64, fromText, toQuery } from "./bytes.js";

/** An error that the server has described. */
export class Problem extends Error {
  constructor({ detail, kind, key_absent }) {
    super(detail);
    this.kind = kind;
    this.isKeyAbsent = key_absent === true;
  }
}

/** Integers that a Number would round, as offsets can be, become BigInts. */
function parse(json) {
  if (!/":-?\d{16}/.test(json)) return JSON.parse(json);
  return JSON.parse(json, (_, value, context) => {
    if (!Number.isInteger(value) || Number.isSafeInteger(value)) return value;
    if (!context) throw new Error("this browser would round numbers above 2^53; use a newer one");
    return BigInt(context.source);
  });
}

const failWith = (message) => (cause) => {
  throw new Error(message, { cause });
};
const cut = failWith("the connection was cut before the server had finished its answer");

async function request(path, params, signal) {
  const query = toQuery(params);
  // A key may be too long for an address. These three only read, also by POST.
  const sent = /^topics\/[^/]+\/(keys|lookup|history)$/.test(path)
    ? fetch(`v1/${path}`, { signal, method: "POST", body: query })
    : fetch(`v1/${path}${query && "?"}${query}`, { signal });
  const response = await sent.catch(failWith("the server cannot be reached"));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new Problem({ detail: `the server answered with status ${response.status}`, ...problem });
}

export async function report(path, params, signal) {
  const response = await request(path, params, signal);
  return parse(await response.text().catch(cut));
}

/** Resolves once the server has accepted the request, to the lines as they arrive, in batches. */
export async function stream(path, params, signal) {
  const response = await request(path, params, signal);
  return batches(response.body.pipeThrough(new TextDecoderStream()).getReader());
}

async function* batches(reader) {
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(cut);
    if (done) return unfinished && cut();
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    const error = lines.at(-1)?.startsWith('{"error":') && parse(lines.pop()).error;
    // A blank line is a heartbeat.
    yield lines.filter((line) => line !== "");
    if (error) throw new Problem(error);
  }
}

/** Gives the key, the value and the headers as bytes, or null where there are none. */
export function decodeMessage({ key, key_base64, value, value_base64, headers = [], ...rest }) {
  const either = (text, base64) => {
    if (typeof text === "string") return fromText(text);
    return base64 === undefined ? null : fromBase64(base64);
  };
  return {
    ...rest,
    key: either(key, key_base64),
    value: either(value, value_base64),
    headers: headers.map((pair) => pair.map((part) => either(part, part?.base64))),
  };
}

export const parseMessage = (line) => decodeMessage(parse(line));

/** Reads all messages of a response, and keeps what `keep` makes of each. */
export async function messages(path, params, signal, keep = (message) => message) {
  const kept = [];
  for await (const lines of await stream(path, params, signal)) {
    for (const line of lines) kept.push(keep(parseMessage(line)));
  }
  return kept;
}
