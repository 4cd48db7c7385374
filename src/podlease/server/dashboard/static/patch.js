// Makes a part of the page equal to a fresh copy of it, and keeps every node that the copy has too.
// A node with an `id` or a `data-key` only ever stands for that one thing, such as one job's row.
// A node with `data-own-updates` is left to the script that looks after it.

export function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const had = childrenByKey(shown);
  const wanted = childrenByKey(fresh);
  for (const [key, node] of had) if (!wanted.has(key)) node.remove();
  let next = shown.firstChild;
  for (const [key, node] of wanted) {
    const kept = had.get(key);
    if (kept && !kept.hasAttribute?.("data-own-updates")) patch(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
  }
}

// A child without a key of its own is known by its place among its kind, after the last child that has one.
function childrenByKey(parent) {
  const children = new Map();
  let lastKey = "";
  let counts = {};
  for (const node of parent.childNodes) {
    const key = node.id || node.dataset?.key;
    if (key) [lastKey, counts] = [key, {}];
    counts[node.nodeName] = (counts[node.nodeName] ?? 0) + 1;
    children.set(`${lastKey} ${node.nodeName} ${counts[node.nodeName]}`, node);
  }
  return children;
}
