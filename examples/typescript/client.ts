// A client with nothing but generated stubs: memory, a tool, a task and an error's details.
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { BadRequestSchema } from "./gen/google/rpc/error_details_pb.js";
import { EntryKind } from "./gen/hailwire/v1/journal_pb.js";
import { MemoryService } from "./gen/hailwire/v1/memory_pb.js";
import { TaskService } from "./gen/hailwire/v1/task_pb.js";
import { ToolService } from "./gen/hailwire/v1/tool_pb.js";

const [agent = "orders", text = "green tea"] = process.argv.slice(2);
const transport = createGrpcTransport({
  baseUrl: (process.env.HAILWIRE_URL ?? "grpc://127.0.0.1:5201").replace(/^grpc/, "http"),
  interceptors: [
    (next) => (request) => {
      request.header.set("x-api-key", process.env.HAILWIRE_KEY ?? "");
      return next(request);
    },
  ],
});

const memory = createClient(MemoryService, transport);
await memory.saveMemory({ content: "TypeScript was born in 2012" });
for (const found of (await memory.searchMemories({ query: "born" })).results) {
  console.log("found:", found.memory?.content);
}

const greeting = await createClient(ToolService, transport).callTool({
  tool: "greeter.greet",
  input: { case: "argumentsJson", value: JSON.stringify({ name: "TypeScript" }) },
});
console.log("tool:", greeting.resultJson);

const tasks = createClient(TaskService, transport);
const { task } = await tasks.startTask({
  agent,
  message: { parts: [{ content: { case: "text", value: text } }] },
});
for await (const { entries } of tasks.watchTask({ id: task?.id })) {
  for (const { kind, payload, prompt } of entries) {
    console.log("task:", EntryKind[kind], payload?.json ?? "");
    if (kind === EntryKind.PROMPTED && prompt?.subject === "orders.send_receipt") {
      await tasks.approveCall({ id: task?.id, promptId: prompt.id, isApproved: true });
    }
  }
}

try {
  await memory.saveMemory({});
} catch (thrown) {
  const error = ConnectError.from(thrown);
  for (const bad of error.findDetails(BadRequestSchema).flatMap((each) => each.fieldViolations)) {
    console.log("error:", Code[error.code], bad.field, bad.description);
  }
}
