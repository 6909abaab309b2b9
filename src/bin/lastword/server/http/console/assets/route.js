// Addresses. All that a view shows is named after the `#`, so that it has a link and Back works.

import { fromQuery, toQuery } from "./bytes.js";

export function href(path, params = {}) {
  const query = toQuery(params);
  return `#/${path}${query && "?"}${query}`;
}

export const topicHref = (topic, page = "", params = {}) => href(`topics/${topic}/${page}`, params);

export const groupHref = (name) => href("groups/group", { name });

/** Goes to an address, or reads it again if it is the present one. */
export function go(address) {
  if (address === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = address;
}

/** The present address. Its signal aborts when the view is left. */
export class Route {
  #path;
  #params;

  constructor(signal) {
    const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
    this.#path = path;
    this.#params = fromQuery(query);
    this.parts = path.split("/");
    this.signal = signal;
  }

  bytes(name) {
    return this.#params[name];
  }

  text(name) {
    const bytes = this.#params[name];
    return bytes && new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  }

  /** The address of this page with some parameters changed, or removed by undefined. */
  with(changes) {
    return href(this.#path, { ...this.#params, ...changes });
  }

  /** Changes parameters with no new entry in the history, and no new read. */
  replace(changes) {
    const address = this.with(changes);
    this.#params = fromQuery(address.split("?")[1] ?? "");
    if (!this.signal.aborted) history.replaceState(null, "", address);
  }
}
