// Sends a chat's forms without leaving the page, which would lose the chosen attachments.

// Gives the reply, unless it is a refusal or there is none. That is shown instead.
export async function post(url, body, onFailure) {
  const fault = document.getElementById("unsent");
  const reply = await fetch(url, { method: "POST", body }).catch(() => null);
  fault.hidden = true;
  if (reply?.ok) return reply;
  onFailure();
  const cause = (await pageOf(reply)).querySelector("[role=alert]")?.textContent;
  fault.textContent = `Not sent: ${cause ?? "the server cannot be reached"}`;
  fault.hidden = false;
}

// For a turn's buttons. What they change comes by the stream.
export async function postInPlace(event) {
  const form = event.target;
  if (event.defaultPrevented || !form.closest("#turns")) return;
  event.preventDefault();
  const allowAgain = () => delete form.dataset.sent;
  const reply = await post(form.action, new FormData(form, event.submitter), allowAgain);
  if (!reply) return;
  if (new URL(reply.url).pathname.endsWith("/sign-in")) return location.assign(reply.url);
  const note = (await pageOf(reply)).querySelector("main > .note");
  document.querySelector("main > .note")?.remove();
  if (note) document.querySelector("main").prepend(note);
  document.getElementById("composer")?.text.focus();
  allowAgain();
}

async function pageOf(reply) {
  return new DOMParser().parseFromString((await reply?.text()) ?? "", "text/html");
}
