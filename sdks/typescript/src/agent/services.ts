/** The services that the server calls in an agent's process: tools, events and control. */
import { isDeepStrictEqual } from "node:util";
import {
  type DescMessage,
  type DescMethodUnary,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
} from "@bufbuild/protobuf";
import { timestampDate, timestampNow } from "@bufbuild/protobuf/wkt";
import { SpanKind } from "@opentelemetry/api";
import { Mesh } from "../client/mesh.js";
import { FailedPrecondition, Internal, messageOf, NotFound, Unimplemented } from "../errors.js";
import { ControlService } from "../gen/hailwire/v1/control_pb.js";
import type { Envelope } from "../gen/hailwire/v1/envelope_pb.js";
import { type Event, EventHandlerService } from "../gen/hailwire/v1/event_pb.js";
import { type CallToolRequest, ToolService } from "../gen/hailwire/v1/tool_pb.js";
import { fromJson, toJson } from "../json.js";
import { deadlineAfter, encode, pathOf } from "../rpc/service.js";
import type { Serve } from "../rpc/session.js";
import { inSpan } from "../tracing.js";
import type { Config, Definition } from "./definition.js";
import { taskError, toolError } from "./failures.js";

export class AgentServices {
  isPaused = false;
  readonly #routes = new Map<string, Serve>();
  readonly #open = new Set<Promise<unknown>>();

  constructor(
    private readonly definition: Definition,
    private readonly agent: { readonly mesh: Mesh; stop(): unknown },
  ) {
    const startTime = timestampNow();
    const control = ControlService.method;
    const pause = (isPaused: boolean) => () => {
      this.isPaused = isPaused;
      return {};
    };
    this.#route(ToolService.method.callTool, (request, call, signal) =>
      this.#callTool(request, call, signal),
    );
    this.#route(EventHandlerService.method.handleEvent, ({ event, attempt }) =>
      this.#handleEvent(event as Event, attempt),
    );
    this.#route(control.pauseAgent, pause(true));
    this.#route(control.resumeAgent, pause(false));
    this.#route(control.configureAgent, ({ configJson }) => this.#configure(fromJson(configJson)));
    this.#route(control.getAgentStatus, () => ({
      paused: this.isPaused,
      processes: [{ startTime, openCalls: this.#open.size }],
    }));
    this.#route(control.shutDownAgent, () => {
      agent.stop();
      return { processCount: 1 };
    });
  }

  readonly serve: Serve = (call, signal) => {
    const route = this.#routes.get(call.method);
    if (!route) throw new Unimplemented(`${call.method} is not served here`);
    const answer = route(call, signal).finally(() => this.#open.delete(answer));
    this.#open.add(answer);
    return answer;
  };

  async drain(): Promise<void> {
    while (this.#open.size) await Promise.allSettled(this.#open);
  }

  #route<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    answer: (
      request: MessageShape<Input>,
      call: Envelope,
      signal: AbortSignal,
    ) => MessageInitShape<NoInfer<Output>> | Promise<MessageInitShape<NoInfer<Output>>>,
  ): void {
    this.#routes.set(pathOf(method), async (call, signal) =>
      encode(method.output, await answer(fromBinary(method.input, call.payload), call, signal)),
    );
  }

  async #callTool(
    { tool, input, idempotencyKey }: CallToolRequest,
    call: Envelope,
    signal: AbortSignal,
  ) {
    const run = this.definition.tools.get(tool);
    if (!run) throw new NotFound(`this version of the agent has no tool ${tool}`);
    const { caller, space, actingFor, traceparent } = call;
    const deadline = deadlineAfter(Number(call.timeoutMs) || undefined);
    const mesh = new Mesh(this.agent.mesh.connection, {
      space,
      actingFor,
      traceparent,
      deadline,
      signal,
    });
    const args = input.case === "argumentsJson" ? fromJson(input.value) : input.value;
    const attributes = { "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool };
    let result: unknown;
    try {
      result = await inSpan(
        `execute_tool ${tool}`,
        { kind: SpanKind.SERVER, traceparent, attributes },
        () => run(args ?? {}, { tool, caller, space, idempotencyKey, abortSignal: signal, mesh }),
      );
    } catch (thrown) {
      throw toolError(thrown, tool);
    }
    try {
      return { resultJson: toJson(result, "its result") };
    } catch (error) {
      throw new Internal(`${tool} ran, but ${messageOf(error)}`);
    }
  }

  async #handleEvent(event: Event, attempt: number) {
    const { id, topic, space, sender, publishTime = timestampNow(), payload, traceparent } = event;
    const matching = this.definition.listeners.filter(({ pattern }) => matches(pattern, topic));
    if (!matching.length)
      throw new NotFound(`this version of the agent has no handler for ${topic}`);
    const data = payload.case === "message" ? payload.value : fromJson(payload.value);
    const mesh = new Mesh(this.agent.mesh.connection, { space, traceparent });
    const attributes = {
      "messaging.system": "hailwire",
      "messaging.operation.type": "process",
      "messaging.destination.name": topic,
    };
    try {
      await inSpan(
        `process ${topic}`,
        { kind: SpanKind.CONSUMER, traceparent, attributes },
        async () => {
          for (const handle of new Set(matching.map((each) => each.handle))) {
            await handle({
              id,
              topic,
              space,
              sender,
              time: timestampDate(publishTime),
              attempt,
              data,
              mesh,
            });
          }
        },
      );
    } catch (thrown) {
      throw toolError(thrown, `the handler of ${topic}`);
    }
    return {};
  }

  async #configure(config: Config) {
    if (isDeepStrictEqual(config, this.definition.config)) return {};
    try {
      for (const hook of this.definition.configHooks) await hook(config);
    } catch (thrown) {
      // The server would take UNAVAILABLE for a process that has not heard.
      throw new FailedPrecondition(taskError(thrown, "onConfig").message);
    }
    this.definition.config = config;
    return {};
  }
}

/** `*` stands for one word and `#` for any number. */
function matches(pattern: string, topic: string): boolean {
  const words = topic.split(".");
  // Whether the parts so far can stand for the first N words.
  let reached = [true, ...words.map(() => false)];
  for (const part of pattern.split(".")) {
    const first = reached.indexOf(true);
    reached = reached.map((_, count, before) =>
      part === "#"
        ? first >= 0 && count >= first
        : before[count - 1] === true && (part === "*" || part === words[count - 1]),
    );
  }
  return reached[words.length] === true;
}
