"use strict";
const byId = (id) => document.getElementById(id);

function holdsRank(spans, rank) {
  return spans === "all" || spans.split(", ").some((span) => {
    const [first, last = first] = span.split("-").map(Number);
    return first <= rank && rank <= last;
  });
}

function applyFilter() {
  const wanted = byId("filter")?.value.trim().toLowerCase();
  if (wanted === undefined) return;
  const rank = /^(?:rank\s*)?(\d+)$/.exec(wanted);
  const rows = [...document.querySelectorAll("#incidents details")];
  for (const row of rows) {
    row.hidden = !(rank ? holdsRank(row.dataset.ranks, Number(rank[1])) : row.textContent.toLowerCase().includes(wanted));
  }
  byId("nothing").hidden = rows.some((row) => !row.hidden);
}

function openIncident(hash) {
  const row = byId(hash.slice(1));
  if (row) Object.assign(row, { hidden: false, open: true });
}

const isSameKind = (one, other) => one.nodeName === other.nodeName && one.id === other.id;

// Changes only what differs, so that the reader's selection, focus, scrolling and open rows stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = old.firstChild;
  const dropUntil = (end) => {
    while (next !== end) {
      const gone = next;
      next = next.nextSibling;
      named.delete(gone.id);
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? named.get(child.id) : next;
    if (match && isSameKind(match, child)) {
      dropUntil(match);
      named.delete(match.id);
      patch(match, child);
      next = match.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  dropUntil(null);
}

const LATE_MS = 8000;
const isLive = () => document.querySelector("main[data-live]") !== null;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const fetchPage = (headers, ms) =>
  fetch(location.pathname + location.search, { headers, cache: "no-store", signal: AbortSignal.timeout(ms) });
let shownAt = new Date();

function show(html) {
  if (!isLive()) return; // an earlier page can arrive after the last one
  const page = new DOMParser().parseFromString(html, "text/html");
  patch(document.querySelector("main"), page.querySelector("main"));
  document.title = page.title;
  applyFilter();
  shownAt = new Date();
  byId("offline").hidden = true;
}

function showOffline() {
  if (!isLive()) return;
  byId("offline").querySelector("time").textContent = shownAt.toLocaleTimeString();
  byId("offline").hidden = false;
  Object.assign(byId("state"), { className: "state no_answer", textContent: "no answer" });
  document.querySelector("main").classList.add("stale");
  document.title = document.title.replace(/^[^·]*/, "no answer ");
}

async function keepRefreshing() {
  let tookMs = 0;
  while (isLive()) {
    await sleep(Math.min(30000, Math.max(2000, 5 * tookMs)));
    if (document.hidden || !isLive()) continue;
    const began = performance.now();
    const late = setTimeout(showOffline, LATE_MS + 2 * tookMs);
    try {
      const reply = await fetchPage({}, 30000);
      if (!reply.ok) throw new Error(reply.statusText);
      show(await reply.text());
      tookMs = performance.now() - began;
    } catch {
      showOffline();
    }
    clearTimeout(late);
  }
}

// The server ends with the job. It answers this request just before, so that even a hidden tab shows the end.
async function awaitLastPage() {
  while (isLive()) {
    const began = performance.now();
    try {
      const reply = await fetchPage({ Prefer: "wait" }, 60000);
      if (reply.status === 200) show(await reply.text());
    } catch {
      // `keepRefreshing` finds out whether the server is gone.
    }
    if (performance.now() - began < 2000) await sleep(2000);
  }
}

document.addEventListener("input", applyFilter);
document.addEventListener("click", ({ target }) => target.hash && openIncident(target.hash));
document.addEventListener("mouseover", ({ target }) => {
  const cells = target.matches(".track a") && byId(target.hash.slice(1)).firstChild.children;
  if (cells) target.title = `Step ${cells[2].textContent}: ${cells[4].textContent}; paused ${cells[6].textContent}`;
});
openIncident(location.hash);
keepRefreshing();
awaitLastPage();
