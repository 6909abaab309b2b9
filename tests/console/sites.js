// Other servers on loopback, each for the length of one test.

import { once } from "node:events";
import { createServer, request } from "node:http";

async function serve(t, handle) {
  const site = createServer(handle).listen(0, "127.0.0.1");
  t.after(() => site.close().closeAllConnections());
  await once(site, "listening");
  return site.address().port;
}

/** The port of a site with one blank page. */
export const blankSite = (t) =>
  serve(t, (_, response) => {
    response.writeHead(200, { "content-type": "text/html" }).end("<!doctype html><body>");
  });

/** The address at which a proxy serves `target` under `prefix`, and nothing else. */
export async function prefixProxy(t, prefix, target) {
  const port = await serve(t, (incoming, response) => {
    if (!incoming.url.startsWith(prefix)) return response.writeHead(404).end();
    const { method, headers } = incoming;
    const outgoing = request(target + incoming.url.slice(prefix.length), { method, headers });
    outgoing.on("response", (it) => it.pipe(response.writeHead(it.statusCode, it.headers)));
    outgoing.on("error", () => response.destroy());
    incoming.pipe(outgoing);
  });
  return `http://127.0.0.1:${port}${prefix}`;
}
