// Shows the page that the address names, and moves the focus.

import { fill } from "./dom.js";
import { clusterPage } from "./pages/cluster.js";
import { groupPage } from "./pages/group.js";
import { groupsPage } from "./pages/groups.js";
import { topicPage } from "./pages/topic.js";
import { topicsPage } from "./pages/topics.js";
import { Route } from "./route.js";
import { heading, problem } from "./widgets.js";

/** How long the old view stays while the new one is read. */
const PATIENCE_MS = 400;

const main = document.querySelector("main");
let view = new AbortController();

async function page(route, meanwhile) {
  const [section, item] = route.parts;
  if (section === "cluster") return clusterPage(route);
  if (section === "groups") return item ? groupPage(route) : groupsPage(route);
  if (section === "topics" && item) return topicPage(route, meanwhile);
  if (section === "topics" || section === "") return topicsPage(route);
  throw new Error("there is no such page");
}

/** The focus goes to the control with the id `focusedId` if there is one, or else to the title. */
function draw(route, content, focusedId) {
  fill(main, content);
  const title = main.querySelector("h1");
  document.title = `${title.textContent} · lastword`;
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#/${route.parts[0] || "topics"}` ? "true" : null;
  }
  const { scroll = 0, linkIndex } = history.state ?? {};
  const control = focusedId && document.getElementById(focusedId);
  scrollTo(0, scroll);
  (main.querySelectorAll("a")[linkIndex] || control || title).focus();
}

async function show() {
  view.abort();
  view = new AbortController();
  const route = new Route(view.signal);
  const focusedId = document.activeElement?.id;
  const drawIfCurrent = (content) =>
    route.signal.aborted || draw(route, content, document.activeElement?.id || focusedId);
  let timer;
  const meanwhile = (content) => {
    timer = setTimeout(drawIfCurrent, PATIENCE_MS, content);
  };
  main.ariaBusy = true;
  const content = await page(route, meanwhile).catch((error) => [
    heading("Cannot show this page"),
    problem(error.message),
  ]);
  clearTimeout(timer);
  if (route.signal.aborted) return;
  drawIfCurrent(content);
  main.ariaBusy = false;
  history.replaceState(null, "");
}

/** The browser cannot do this for Back, since the view is drawn only after it was read again. */
function rememberPlace({ target, ctrlKey, metaKey, shiftKey }) {
  const link = target.closest("a");
  if (!link || link.hash === location.hash || ctrlKey || metaKey || shiftKey) return;
  const linkIndex = Array.from(main.querySelectorAll("a")).indexOf(link);
  history.replaceState({ scroll: scrollY, linkIndex }, "");
}

function focusSearch(event) {
  const isTyping = event.target.matches("input:not([type=checkbox])");
  const input = main.querySelector("input");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping || !input) return;
  event.preventDefault();
  input.focus();
  input.select();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", show);
addEventListener("keydown", focusSearch);
main.addEventListener("click", rememberPlace);
document.getElementById("refresh").addEventListener("click", show);
show();
