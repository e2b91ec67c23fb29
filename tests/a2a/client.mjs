// Sends, streams, answers and reads through the official client, and prints what it saw.
import { ClientFactory } from "@a2a-js/sdk/client";

const [url, key, version] = process.argv.slice(2);
const isOld = version === "0.3";
const client = await new ClientFactory().createFromUrl(url);
const options = { serviceParameters: { Authorization: `Bearer ${key}` } };

const textOf = (holder) => holder.parts.map((part) => (isOld ? part.text : part.content.value)).join("");
const request = (text, skill, taskId) => ({
  message: {
    kind: "message",
    messageId: crypto.randomUUID(),
    role: isOld ? "user" : 1,
    parts: [isOld ? { kind: "text", text } : { content: { $case: "text", value: text } }],
    taskId,
  },
  metadata: { skill },
});

const echoed = await client.sendMessage(request("tea", "echo"), options);
let last;
for await (const event of client.sendMessageStream(request("tea", "order"), options)) {
  last = isOld ? event : event.payload.value;
}
await client.sendMessage(request("2", "order", last.taskId), options);
const ordered = await client.getTask({ id: last.taskId }, options);
console.log(JSON.stringify([echoed.artifacts[0], last.status.message, ordered.artifacts[0]].map(textOf)));
