// Keeps a chat's turns up to date.

import { setUpComposer } from "./composer.js";
import { localiseTimes } from "./console.js";
import { postInPlace } from "./posting.js";

const LOOK_MILLISECONDS = 3000;
const turns = document.getElementById("turns");
const offline = document.getElementById("offline");
const composer = document.getElementById("composer");
let stream, retry;

function follow() {
  stream?.close();
  clearTimeout(retry);
  const live = [...turns.querySelectorAll("[data-live]")];
  // A browser has few connections to a host, so a hidden tab gives its own up.
  if (!live.length || document.hidden) return;
  const url = new URL(turns.dataset.stream, location);
  for (const turn of live) url.searchParams.append("task", turn.dataset.live);
  stream = new EventSource(url);
  stream.onopen = () => (offline.hidden = true);
  stream.onmessage = (event) => show(JSON.parse(event.data));
  stream.addEventListener("end", () => stream.close());
  stream.onerror = async () => {
    stream.close();
    offline.hidden = false;
    retry = setTimeout(follow, 1000);
    const reply = await fetch(location.href, { method: "HEAD" }).catch(() => null);
    if (reply?.redirected) location.reload();
  };
}

function show({ id, html }) {
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 80;
  const template = document.createElement("template");
  template.innerHTML = html;
  const [old, fresh] = [document.getElementById(`turn-${id}`), template.content.firstElementChild];
  if (!fresh) return old?.remove();
  localiseTimes(fresh);
  if (old) patch(old, fresh);
  else turns.append(fresh);
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

// A block that has not changed stays, with its focus, its selection and what is typed in it.
function patch(old, fresh) {
  const kept = new Map([...old.children].map((block) => [block.dataset.key, block]));
  const blocks = [...fresh.children].map((block) => {
    const before = kept.get(block.dataset.key);
    if (before && before.dataset.revision === block.dataset.revision) return before;
    if (before?.open) block.open = true;
    return block;
  });
  for (const block of kept.values()) if (!blocks.includes(block)) block.remove();
  blocks.forEach((block, at) => old.children[at] === block || old.insertBefore(block, old.children[at]));
  old.className = fresh.className;
  if (!fresh.dataset.live) delete old.dataset.live;
}

// Each gets an empty place, in order, which the stream then fills.
async function lookForTurnsBegunElsewhere() {
  if (document.hidden) return;
  const ids = await fetch(turns.dataset.listing).then((reply) => reply.json()).catch(() => []);
  const unknown = ids.filter((id) => !document.getElementById(`turn-${id}`));
  if (!unknown.length) return;
  for (const id of unknown) {
    const place = Object.assign(document.createElement("article"), { id: `turn-${id}` });
    place.dataset.live = id;
    turns.append(place);
  }
  turns.querySelector(":scope > .empty")?.remove();
  follow();
}

document.addEventListener("visibilitychange", follow);
// After console.js has asked for any confirmation.
addEventListener("submit", postInPlace);
if (turns.dataset.listing) setInterval(lookForTurnsBegunElsewhere, LOOK_MILLISECONDS);
turns.scrollTop = turns.scrollHeight;
follow();
if (composer) setUpComposer(composer);
