// Keeps unfinished turns up to date, and makes the message box pleasant.

import { localiseTimes } from "./console.js";

const RECALLED_MESSAGES = 50;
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
  if (!fresh.dataset.live) delete old.dataset.live;
}

function setUpComposer() {
  const box = composer.text;
  const draftKey = `draft ${location.search}`;
  const sent = JSON.parse(sessionStorage.getItem("sent") ?? "[]");
  let recalled = sent.length;
  box.oninput = () => sessionStorage.setItem(draftKey, box.value);
  if (box.value) box.oninput(); // Typed before this script arrived.
  else box.value = sessionStorage.getItem(draftKey) ?? "";
  box.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      composer.requestSubmit();
    } else if (step && !box.readOnly && box.value === (sent[recalled] ?? "")) {
      event.preventDefault();
      recalled = Math.min(sent.length, Math.max(0, recalled + step));
      box.value = sent[recalled] ?? "";
    }
  };
  // What was added to a message on its way would be lost with the page.
  const lock = (isSending) => {
    box.readOnly = composer.files.disabled = isSending;
    composer.querySelector("button").textContent = isSending ? "Sending…" : "Send";
  };
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  composer.onsubmit = async (event) => {
    event.preventDefault();
    if (box.readOnly || (!box.value.trim() && !composer.files.files.length)) return;
    const body = new FormData(composer);
    lock(true);
    // Sent from here, so that a refusal or an outage loses neither the text nor its attachments.
    const reply = await fetch(composer.action, { method: "POST", body }).catch(() => null);
    if (reply?.ok && reply.url.includes("conversation=")) {
      sessionStorage.setItem("sent", JSON.stringify([...sent, box.value].slice(-RECALLED_MESSAGES)));
      sessionStorage.removeItem(draftKey);
    }
    if (reply?.ok) return location.assign(reply.url);
    lock(false);
    const page = new DOMParser().parseFromString((await reply?.text()) ?? "", "text/html");
    const fault = document.getElementById("unsent");
    fault.textContent = `Not sent: ${page.querySelector("[role=alert]")?.textContent ?? "the server cannot be reached"}`;
    fault.hidden = false;
  };
}

document.addEventListener("visibilitychange", follow);
turns.scrollTop = turns.scrollHeight;
follow();
if (composer) setUpComposer();
