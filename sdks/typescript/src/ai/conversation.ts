/** Carries the AI SDK's messages from one task of a conversation to the next. */
import type { ModelMessage } from "ai";
import { pages } from "../client/mesh.js";
import { ConversationService, type Turn } from "../gen/hailwire/v1/conversation_pb.js";
import { Role } from "../gen/hailwire/v1/message_pb.js";
import { fromJson, toJson } from "../json.js";
import type { Task } from "../tasks/task.js";

const MAX_HISTORY_CHARACTERS = 8_000_000;
const MAX_TURN_CHARACTERS = 500_000;
const MAX_SHORTENED_CHARACTERS = 2000;
const NO_ANSWER =
  "(I have not answered this request. Its task may have called tools, or may yet do so, " +
  "so I should check before I repeat any of that.)";

/** What the adapters of every SDK keep beside a turn. */
interface Detail {
  format?: string;
  /** The number of the turn that this one answers. */
  answers?: number;
  messages?: ModelMessage[];
}

/**
 * Adds the user's turn, and gives what came before it. The journal keeps only where the history
 * ended, or each task would store all of it.
 */
export async function joinConversation(task: Task, prompt: string) {
  const { conversationId, agent } = task.info;
  const format = `vercel_ai/${agent}`;
  const writing = task.withOptions({ effect: "idempotent" });
  const append = async (role: Role, text: string, detail: Detail, requestId: string) => {
    let full = toJson({ format, ...detail }, "the messages");
    if (full.length > MAX_TURN_CHARACTERS) {
      full = toJson(
        { format, ...detail, messages: detail.messages?.map(shortened) },
        "the messages",
      );
    }
    const detailJson =
      full.length > MAX_TURN_CHARACTERS
        ? JSON.stringify({ format, answers: detail.answers })
        : full;
    const speaker = role === Role.AGENT ? agent : "";
    const turns = [{ role, speaker, content: text.slice(0, MAX_TURN_CHARACTERS), detailJson }];
    const added = await task.mesh
      .service(ConversationService)
      .appendTurns({ conversationId, turns, requestId });
    return { id: added.ids[0], number: added.lastNumber };
  };
  const request = await writing.step("history", () =>
    append(Role.USER, prompt, {}, task.idempotencyKey),
  );
  return {
    history: toMessages(await turnsBefore(task, request.number), format),
    answer: (text: string, messages: ModelMessage[]) =>
      writing.step("remember", () =>
        append(Role.AGENT, text, { answers: request.number, messages }, `${request.id}/answer`),
      ),
  };
}

/** With its long tool results cut, so that a later turn still sees which calls were made. */
function shortened(message: ModelMessage): ModelMessage {
  if (message.role !== "tool") return message;
  const content = message.content.map((part) => {
    if (part.type !== "tool-result") return part;
    const json = toJson(part.output, "a tool's result");
    if (json.length <= MAX_SHORTENED_CHARACTERS) return part;
    const value = `${json.slice(0, MAX_SHORTENED_CHARACTERS)} (The rest was too large to keep.)`;
    return { ...part, output: { type: "text" as const, value } };
  });
  return { ...message, content };
}

async function turnsBefore(task: Task, number: number): Promise<Turn[]> {
  if (number === 1) return [];
  const { listTurns } = task.mesh.service(ConversationService);
  const request = {
    conversationId: task.info.conversationId,
    isNewestFirst: true,
    startNumber: number - 1,
  };
  const turns: Turn[] = [];
  let room = MAX_HISTORY_CHARACTERS;
  for await (const page of pages((pageToken) => listTurns({ ...request, pageToken }))) {
    for (const turn of page.turns) {
      room -= turn.content.length + turn.detailJson.length;
      if (room < 0) return turns.reverse();
      turns.push(turn);
    }
  }
  return turns.reverse();
}

/** Each answer comes straight after its request, whenever it was given. */
function toMessages(turns: Turn[], format: string): ModelMessage[] {
  const detailed = turns.map((turn) => {
    const detail = turn.detailJson.startsWith('{"format":')
      ? fromJson<Detail>(turn.detailJson)
      : {};
    return { ...turn, ...detail };
  });
  const answers = new Map(detailed.map((turn) => [turn.answers, turn]));
  const numbers = new Set<number | undefined>(turns.map(({ number }) => number));
  return detailed.flatMap((turn): ModelMessage[] => {
    const said: ModelMessage = {
      role: turn.role === Role.USER ? "user" : "assistant",
      content: turn.content,
    };
    if (numbers.has(turn.answers)) return [];
    const answer = answers.get(turn.number);
    if (answer?.format === format && answer.messages) return [said, ...answer.messages];
    if (!answer && !(turn.format && turn.role === Role.USER)) return [said];
    return [said, { role: "assistant", content: answer?.content ?? NO_ANSWER }];
  });
}
