// Numbers, sizes and times. An integer may be a Number or a BigInt.

const grouped = new Intl.NumberFormat("en-US");
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = { d: 86_400_000, h: 3_600_000, min: 60_000, s: 1000, ms: 1 };

export const count = (number) => grouped.format(number);

export const plural = (number, noun) =>
  `${count(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(Number(bytes), 1)) / 10);
  const scaled = Number(bytes) / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 100 ? 1 : 0))} ${SIZE_UNITS[power]}`;
}

export function percent(part, whole) {
  const share = part > 0 ? (100 * Number(part)) / Number(whole) : 0;
  return share > 0 && share < 1 ? "<1%" : `${Math.round(share)}%`;
}

export function duration(millis) {
  const parts = [];
  let rest = Number(millis);
  for (const [unit, length] of Object.entries(TIME_UNITS)) {
    if (rest >= length) parts.push(`${count(Math.floor(rest / length))} ${unit}`);
    rest %= length;
  }
  return parts.join(" ") || "0 ms";
}

/** In UTC, as the command line prints it. A producer may give a timestamp that no date has. */
export function time(millis) {
  const date = new Date(Number(millis));
  if (Number.isNaN(date.getTime())) return `${millis} ms`;
  return date.toISOString().replace("T", " ").replace("Z", "");
}

/** Ascending numbers, with runs joined: `0–3, 7`. */
export function ranges(numbers) {
  const runs = [];
  for (const number of numbers.toSorted((one, other) => one - other)) {
    if (runs.at(-1)?.last === number - 1) runs.at(-1).last = number;
    else runs.push({ first: number, last: number });
  }
  return runs.map(({ first, last }) => (first === last ? first : `${first}–${last}`)).join(", ");
}
