// Bytes to and from text, hex and queries. Keys and values are always Uint8Arrays.

const HEX = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));
const PERCENT = HEX.map((hex, byte) => {
  const character = String.fromCharCode(byte);
  return /[\w.~-]/.test(character) ? character : `%${hex}`;
});

export const fromText = (text) => new TextEncoder().encode(text);

/** Null for binary data. With `isCut`, the bytes may end in the middle of a character. */
export function toText(bytes, isCut = false) {
  // Encoded integers are often valid UTF-8, but text has no NUL.
  if (bytes.includes(0)) return null;
  try {
    const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return decoder.decode(bytes, { stream: isCut });
  } catch {
    return null;
  }
}

function fromLatin1(text) {
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

export const fromBase64 = (text) => fromLatin1(atob(text));

export const toHex = (bytes) => Array.from(bytes, (byte) => HEX[byte]).join(" ");

/** Null unless the text is pairs of hex digits, with any spaces and an optional `0x`. */
export function fromHex(text) {
  const digits = text.replace(/\s/g, "").replace(/^0x/i, "");
  if (digits.length % 2 === 1 || /[^\da-f]/i.test(digits)) return null;
  return Uint8Array.from(digits.match(/../g) ?? [], (pair) => Number.parseInt(pair, 16));
}

/** Unlike URLSearchParams, it carries any bytes. Undefined parameters are left out. */
export function toQuery(params) {
  const encode = (value) => {
    const bytes = value instanceof Uint8Array ? value : fromText(String(value));
    return Array.from(bytes, (byte) => PERCENT[byte]).join("");
  };
  const given = Object.entries(params).filter(([, value]) => value !== undefined);
  return given.map(([name, value]) => `${name}=${encode(value)}`).join("&");
}

/** The bytes of each parameter. The query must be ASCII, as a browser's address is. */
export function fromQuery(query) {
  const unescaped = (_, hex) => String.fromCharCode(Number.parseInt(hex, 16));
  const pairs = Array.from(query.matchAll(/([^&=]+)=([^&]*)/g), ([, name, value]) => [
    name,
    fromLatin1(value.replace(/%([\da-f]{2})/gi, unescaped)),
  ]);
  return Object.fromEntries(pairs);
}
