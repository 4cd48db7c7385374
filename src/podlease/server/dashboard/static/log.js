// Keeps a job's log up to date. The box follows the log's tail until someone scrolls up or selects text.
// From then on it only grows at its end, as the reader nears that, and a sign counts the lines to come.
import { patch } from "./patch.js";

const SLACK_PX = 20;
const SCREENS_AHEAD = 3;

const section = document.getElementById("log");
const tail = () => section?.querySelector("[data-tail]");
const linesOf = (rows) => rows.reduce((sum, row) => sum + Number(row.dataset.lines), 0);
// The box is laid out from its end, so its offset is negative when someone has scrolled up.
const nearsEnd = (box) => -box.scrollTop < SCREENS_AHEAD * box.clientHeight;

// These lines follow the last row in the box. If `uncounted`, there are more still.
let unloaded = 0;
let uncounted = false;

function isBeingRead(box) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode(box, true);
  return box.scrollTop < -SLACK_PX || hasSelection || unloaded > 0;
}

// The page's address, changed to ask for the part of the log that the box needs next.
export function addressToAsk() {
  const address = new URL(location.href);
  for (const name of ["log", "log_from", "line", "find"]) address.searchParams.delete(name);
  const box = tail();
  if (box && isBeingRead(box)) address.searchParams.set("log_from", box.firstElementChild.lastElementChild.dataset.key);
  return address;
}

export function update(page, asked) {
  if (!section || section.hasAttribute("data-still")) return;
  const box = tail();
  if (asked.searchParams.has("log_from")) extend(box, page.querySelector("#log .log"));
  else if (!box || !isBeingRead(box)) patch(section, page.getElementById("log"));
}

// The fresh rows start with the box's last one, since that may end in a line that has been drawn over.
function extend(box, freshBox) {
  const rows = box.firstElementChild;
  const last = rows.lastElementChild;
  const added = [...freshBox.firstElementChild.children];
  const freshLast = added[0].dataset.key === last.dataset.key ? added.shift() : null;
  unloaded = Number(freshBox.dataset.laterLines);
  uncounted = freshBox.hasAttribute("data-uncounted");
  if (nearsEnd(box)) {
    const fromTop = box.scrollHeight + box.scrollTop - box.clientHeight;
    if (freshLast) patch(last.lastElementChild, freshLast.lastElementChild);
    else last.remove();
    for (const row of added) row.classList.add("unread");
    rows.append(...added);
    box.scrollTop = fromTop + box.clientHeight - box.scrollHeight;
  } else {
    unloaded += linesOf(added);
  }
  showSign(box);
}

function showSign(box) {
  const edge = box.getBoundingClientRect().bottom;
  let count = unloaded;
  for (const row of box.querySelectorAll(".unread")) {
    const { bottom, height } = row.getBoundingClientRect();
    if (bottom <= edge) row.classList.remove("unread");
    else count += Math.ceil(row.dataset.lines * Math.min(1, (bottom - edge) / height));
  }
  const sign = document.getElementById("unread");
  sign.hidden = count === 0;
  sign.textContent = `${uncounted ? "Over " : ""}${count.toLocaleString("en")} new ${count === 1 ? "line" : "lines"} ↓`;
}

export function whenMoreIsWanted(ask) {
  const scrolled = ({ target }) => {
    if (target !== tail()) return;
    showSign(target);
    if (unloaded && nearsEnd(target)) ask();
  };
  section?.addEventListener("scroll", scrolled, { capture: true });
  section?.addEventListener("click", ({ target }) => {
    if (target.id !== "unread") return;
    getSelection().removeAllRanges();
    [unloaded, uncounted, tail().scrollTop] = [0, false, 0];
    showSign(tail());
    ask();
  });
}
