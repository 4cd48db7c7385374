// Fetches this page again every two seconds and patches what has changed. Patching, rather than
// replacing, leaves focus, selection, scrolling and an open confirmation as they are.
import * as log from "./log.js";
import { patch } from "./patch.js";

const PAUSE_MS = 2000;
const HIDDEN_PAUSE_MS = 20000; // a tab in the background still shows the bill in its title
const PATIENCE_MS = 15000;
const STALE = "The server gives no fresh figures, so these are out of date. Pods may be billing. Trying again…";

async function refresh() {
  const address = log.addressToAsk();
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !page.getElementById("page")) throw new Error(`No page, but ${response.status}`);
  document.title = page.title;
  const focused = document.activeElement;
  log.update(page, address);
  for (const region of document.querySelectorAll("[data-live]")) patch(region, page.getElementById(region.id));
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // its row has changed place
}

let wake = () => {};
document.addEventListener("visibilitychange", () => wake());
log.whenMoreIsWanted(() => wake());

function rest() {
  return new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, document.hidden ? HIDDEN_PAUSE_MS : PAUSE_MS);
  });
}

// The Cancel question closes on Escape, on a click beside it, and on its own link, which else reloads the page.
function dismiss(event) {
  const question = document.querySelector("#cancel[open]");
  if (!question) return;
  const declined = event.key === "Escape" || (event.type === "click" && event.target.matches("#cancel a"));
  if (declined) {
    event.preventDefault();
    question.querySelector("summary").focus();
  }
  if (declined || (event.type === "click" && !question.contains(event.target))) question.open = false;
}
document.addEventListener("click", dismiss);
document.addEventListener("keydown", dismiss);

(async () => {
  for (;;) {
    await rest();
    const fresh = await refresh().then(() => true, () => false);
    const banner = document.getElementById("stale");
    if (banner.hidden !== fresh) banner.textContent = fresh ? "" : STALE;
    banner.hidden = fresh;
    if (!fresh) document.title = "Out of date · podlease";
  }
})();
