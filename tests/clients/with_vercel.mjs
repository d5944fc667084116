// Prints what the Vercel AI SDK makes of a stream, a tool round trip and a schema.
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const sent = [];
let steering = {};
const settings = {
  baseURL: process.env.URL,
  apiKey: process.env.PEERD_API_KEY,
  fetch(url, request) {
    sent.push(JSON.parse(request.body));
    return fetch(url, { ...request, body: JSON.stringify({ ...sent.at(-1), ...steering }) });
  },
};
const provider =
  process.env.PROVIDER === "openai"
    ? createOpenAI(settings)
    : createOpenAICompatible({ name: "peerd", supportsStructuredOutputs: true, ...settings });
const question = { role: "user", content: "Weather?" };
const chat = { model: provider("tiny"), messages: [question], maxRetries: 0, maxOutputTokens: 200 };
const seen = { pieces: [], calls: [] };

const stream = streamText(chat);
for await (const piece of stream.textStream) seen.pieces.push(piece);
const messages = [question, ...(await stream.response).messages, question];
seen.second = (await generateText({ ...chat, messages })).text;

const inputSchema = z.object({ city: z.enum(["Paris", "Köln"]) });
const weather = tool({ inputSchema, execute: (input) => (seen.calls.push(input), "Rain") });
const agent = streamText({ ...chat, tools: { weather }, stopWhen: stepCountIs(2) });
seen.steps = (await agent.steps).map((step) => [step.finishReason, step.text]);
seen.lastRequest = sent.at(-1);

// The model has no script for a schema, so a liking for braces keeps it brief.
steering = { logit_bias: { 92: 100, 94: 100 } };
const schema = z.object({ votes: z.record(z.string(), z.boolean()) });
seen.object = (await generateText({ ...chat, output: Output.object({ schema }) })).output;
console.log(JSON.stringify({ ...seen, sent }));
