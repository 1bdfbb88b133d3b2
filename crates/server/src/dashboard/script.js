// Refreshes a live page in place. It changes only the nodes that differ, so focus, selection, typed
// text and scroll positions stay. A box of output follows its end until the reader scrolls up.
"use strict";

const PAUSE_MS = 1000;
const main = document.querySelector("main");
const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 4;
const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const boxes = () => [...main.querySelectorAll("pre")];

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (fresh.data === old.data) return;
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else if (!isSelected(old)) old.data = fresh.data;
    return;
  }
  // The start of the excerpt has moved, and would take away what is being read.
  if (old.dataset.from !== fresh.dataset.from && (!isAtEnd(old) || isSelected(old))) return;
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  updateChildren(old, fresh);
}

// A child is matched by its id, or else by its place. Those that stay are never moved, if their order is the same.
function updateChildren(parent, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...parent.children].filter((child) => child.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : next && !next.id && next.nodeName === child.nodeName && next;
    byId.delete(child.id);
    if (match && match === next) next = next.nextSibling;
    else parent.insertBefore(match || child, next);
    if (match) update(match, child);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

function follow(followers) {
  for (const [box, end] of followers.map((box) => [box, box.scrollHeight])) box.scrollTop = end;
}

async function refresh() {
  const reply = await fetch(location.href);
  if (reply.status === 401) throw new Error("another daemon has this port");
  if (!reply.ok) return;
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
  const focused = document.activeElement;
  const held = new Set(boxes().filter((box) => !isAtEnd(box) || isSelected(box)));
  update(main, fresh);
  follow(boxes().filter((box) => !held.has(box)));
  // A row that has gone from one table to another is a new node.
  const twin = !focused.isConnected && [...main.querySelectorAll("a")].find((link) => link.href === focused.href);
  if (twin) twin.focus({ preventScroll: true });
}

async function keepFresh() {
  for (let took = 0; "live" in main.dataset; ) {
    await new Promise((resume) => setTimeout(resume, Math.max(PAUSE_MS, took * 10)));
    const began = performance.now();
    if (!document.hidden) await refresh();
    took = Math.min(performance.now() - began, 500);
  }
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target === search || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.focus();
});
follow(boxes().filter((box) => !box.closest("#whole")));
keepFresh().catch(() => (document.getElementById("stopped").hidden = false));
