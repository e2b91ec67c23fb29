// A tool agent with no port of its own. Its calls and the server's share one Exchange stream.
import { PassThrough } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { BusService } from "./gen/hailwire/v1/bus_pb.js";
import { type Envelope, EnvelopeKind, type EnvelopeSchema } from "./gen/hailwire/v1/envelope_pb.js";
import * as registry from "./gen/hailwire/v1/registry_pb.js";
import { CallToolRequestSchema, CallToolResponseSchema, Effect } from "./gen/hailwire/v1/tool_pb.js";

const shout = {
  name: "crier.shout",
  description: "Say a text in capitals.",
  inputSchemaJson: JSON.stringify({
    type: "object",
    properties: { text: { type: "string" } },
    required: ["text"],
  }),
  effect: Effect.READ_ONLY,
};
const card = { name: "crier", description: "Shouts.", tools: [shout] };

const baseUrl = (process.env.HAILWIRE_URL ?? "grpc://127.0.0.1:5201").replace(/^grpc/, "http");
const bus = createClient(BusService, createGrpcTransport({ baseUrl }));
const headers = { "x-api-key": process.env.HAILWIRE_KEY ?? "" };

function encode<T extends DescMessage>(schema: T, fields: MessageInitShape<T>): Uint8Array {
  return toBinary(schema, create(schema, fields));
}

// The server has already checked the tool's name, and its arguments against the schema.
function answer({ method, payload }: Envelope): Uint8Array {
  if (method !== "/hailwire.v1.ToolService/CallTool") {
    throw new ConnectError(`${card.name} does not serve ${method}`, Code.Unimplemented);
  }
  const { input } = fromBinary(CallToolRequestSchema, payload);
  const { text } = input.case === "argumentsJson" ? JSON.parse(input.value) : input.value;
  return encode(CallToolResponseSchema, { resultJson: JSON.stringify(text.toUpperCase()) });
}

// Serves until the stream or the lease ends.
async function serve(): Promise<void> {
  const frames = new PassThrough({ objectMode: true });
  const send = (envelope: MessageInitShape<typeof EnvelopeSchema>) =>
    frames.write({ envelopes: [envelope] });
  let lastId = 0n;
  const call = (name: string, payload: Uint8Array) => {
    const method = `/${registry.RegistryService.typeName}/${name}`;
    send({ kind: EnvelopeKind.CALL, callId: ++lastId, method, payload });
    return lastId;
  };

  const registration = call("RegisterAgent", encode(registry.RegisterAgentRequestSchema, { card }));
  const hangUp = new AbortController();
  let renewing: NodeJS.Timeout | undefined;
  try {
    for await (const { envelopes } of bus.exchange(frames, { headers, signal: hangUp.signal })) {
      for (const envelope of envelopes) {
        const { kind, callId, error, payload } = envelope;
        if (kind === EnvelopeKind.CALL) {
          try {
            send({ kind: EnvelopeKind.REPLY, callId, payload: answer(envelope) });
          } catch (thrown) {
            const { code, rawMessage } = ConnectError.from(thrown);
            send({ kind: EnvelopeKind.REPLY, callId, error: { code, message: rawMessage } });
          }
        } else if (kind === EnvelopeKind.REPLY && error) {
          throw new ConnectError(error.message, error.code);
        } else if (kind === EnvelopeKind.REPLY && callId === registration) {
          const { leaseId, leaseMs } = fromBinary(registry.RegisterAgentResponseSchema, payload);
          const renewal = encode(registry.RenewLeaseRequestSchema, { leaseId });
          renewing = setInterval(() => call("RenewLease", renewal), leaseMs / 3);
          console.log("registered");
        }
      }
    }
  } finally {
    clearInterval(renewing);
    frames.end();
    hangUp.abort();
  }
}

for (;;) {
  await serve().catch((error) => console.error(String(error)));
  await sleep(1000);
}
