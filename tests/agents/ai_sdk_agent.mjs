// An agent on Vercel's AI SDK, with the provider's defaults. It streams one step at a time, and asks again when one fails.
import { readFile } from "node:fs/promises";
import { generateText, streamText, tool } from "ai";
import { z } from "zod";
import { model } from "./model.mjs";

const read = tool({ inputSchema: z.object({ path: z.string() }), execute: ({ path }) => readFile(path, "utf8") });
const messages = [{ role: "user", content: process.argv[2] }];
const settings = { model, messages, tools: { read }, maxRetries: 5 };

for (let reason, failures = 0; reason !== "stop"; ) {
  let failure;
  const step = streamText({ ...settings, onError: ({ error }) => (failure = error) });
  await step.consumeStream();
  if (failure && ++failures > 1) throw failure;
  if (failure) continue;
  reason = await step.finishReason;
  messages.push(...(await step.response).messages);
}
messages.push({ role: "user", content: "Say that again." });
console.log((await generateText(settings)).text);
