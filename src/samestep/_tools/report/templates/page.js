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

// Keeps what the reader has opened, typed and scrolled to.
function swapIn(page) {
  const [old, fresh] = [document, page].map((root) => root.querySelector("main"));
  const filter = byId("filter"), wasTyping = filter === document.activeElement;
  const scrolled = [...old.querySelectorAll(".tall")].map((box) => [box.id, box.scrollTop]);
  for (const details of old.querySelectorAll("details")) page.getElementById(details.id)?.toggleAttribute("open", details.open);
  if (filter) page.getElementById("filter")?.replaceWith(filter);
  old.replaceWith(fresh);
  applyFilter();
  for (const [id, top] of scrolled) byId(id)?.scrollTo(0, top);
  if (wasTyping) filter.focus({ preventScroll: true });
}

async function refresh() {
  const began = performance.now();
  try {
    if (!document.hidden && getSelection().type !== "Range") {
      const reply = await fetch(location.pathname + location.search, { signal: AbortSignal.timeout(30000) });
      if (!reply.ok) throw new Error(reply.statusText);
      swapIn(new DOMParser().parseFromString(await reply.text(), "text/html"));
      byId("offline").hidden = true;
    }
  } catch {
    byId("offline").hidden = false;
  }
  setTimeout(refresh, Math.min(30000, Math.max(2000, 5 * (performance.now() - began))));
}

document.addEventListener("input", applyFilter);
document.addEventListener("click", ({ target }) => target.hash && openIncident(target.hash));
document.addEventListener("mouseover", ({ target }) => {
  const cells = target.matches(".track a") && byId(target.hash.slice(1)).firstChild.children;
  if (cells) target.title = `Step ${cells[2].textContent}: ${cells[4].textContent}; paused ${cells[6].textContent}`;
});
openIncident(location.hash);
if (document.querySelector("[data-live]")) setTimeout(refresh, 2000);
