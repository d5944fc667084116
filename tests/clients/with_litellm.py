"""Prints what LiteLLM makes of a stream, a tool round trip and an overlong prompt."""

import json
import os
import sys
from functools import partial

import litellm

url, function = sys.argv[1], json.loads(sys.argv[2])
ask = partial(litellm.completion, "openai/tiny", api_base=url, api_key=os.environ["PEERD_API_KEY"])
chat = [{"role": "user", "content": "Weather?"}]
tools = [{"type": "function", "function": function}]

seen = {"pieces": [chunk.choices[0].delta.content or "" for chunk in ask(chat, stream=True)]}

message = litellm.stream_chunk_builder(list(ask(chat, tools=tools, stream=True))).choices[0].message
[call] = message.tool_calls
seen["call"] = [call.function.name, json.loads(call.function.arguments)]
result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
seen["answer"] = ask([*chat, message, result], tools=tools).choices[0].message.content

try:
    ask([{"role": "user", "content": "\x01" * 70000}])
except litellm.ContextWindowExceededError as error:
    seen["overlong"] = str(error)
print(json.dumps(seen))
