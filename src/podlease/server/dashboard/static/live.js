// Fetches this page again every two seconds and patches what has changed. Patching, rather than
// replacing, leaves focus, selection, scrolling and an open confirmation as they are.
"use strict";

const PAUSE_MS = 2000;
const HIDDEN_PAUSE_MS = 20000; // a tab in the background still shows the bill in its title
const PATIENCE_MS = 15000;
const STALE = "The server gives no fresh figures, so these are out of date. Pods may be billing. Trying again…";

function patch(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  // A log is laid out from its end, so a negative offset means that someone has scrolled up to read.
  if (shown.hasAttribute("data-tail") && shown.scrollTop < -20) return;
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const had = [...shown.childNodes];
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, index) => (index < had.length ? patch(had[index], node) : shown.append(node)));
  had.slice(wanted.length).forEach((node) => node.remove());
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !page.getElementById("page")) throw new Error(`No page, but ${response.status}`);
  document.title = page.title;
  for (const region of document.querySelectorAll("[data-live]")) patch(region, page.getElementById(region.id));
}

function rest() {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", wake);
      resolve();
    };
    const timer = setTimeout(wake, document.hidden ? HIDDEN_PAUSE_MS : PAUSE_MS);
    document.addEventListener("visibilitychange", wake);
  });
}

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
