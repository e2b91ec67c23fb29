// The message box: drafts, recalled messages and sending.

import { post } from "./posting.js";

const RECALLED_MESSAGES = 50;

export function setUpComposer(composer) {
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
    const reply = await post(composer.action, body, () => lock(false));
    if (reply?.url.includes("conversation=")) {
      sessionStorage.setItem("sent", JSON.stringify([...sent, box.value].slice(-RECALLED_MESSAGES)));
      sessionStorage.removeItem(draftKey);
    }
    if (reply) location.assign(reply.url);
  };
}
