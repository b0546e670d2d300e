// Streams each [path, body] of stdin through its SDK's helper, and prints the final replies.
const { readFileSync } = require("node:fs");
const { OpenAI } = require("openai");
const { Anthropic } = require("@anthropic-ai/sdk");

const settings = { apiKey: "none", maxRetries: 0 };
const gpt = new OpenAI({ baseURL: `${process.argv[2]}/v1`, ...settings });
const claude = new Anthropic({ baseURL: process.argv[2], ...settings });
const helpers = {
  "/v1/chat/completions": (body) => gpt.chat.completions.stream(body).finalChatCompletion(),
  "/v1/responses": (body) => gpt.responses.stream(body).finalResponse(),
  "/v1/messages": (body) => claude.messages.stream(body).finalMessage(),
};

const asked = JSON.parse(readFileSync(0, "utf8"));
Promise.all(asked.map(([path, body]) => helpers[path](body))).then((replies) =>
  console.log(JSON.stringify(replies)),
);
