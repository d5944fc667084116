"""Requests shaped like those of real clients. `make clients` runs the clients themselves."""

import json

import jsonschema
import pytest
import torch
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoModelForCausalLM, AutoTokenizer

from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.daemon.gateway.openai.response_tools import custom_input
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.protocol.requests.chat import ChatMessage, Thinking, ToolCall
from tests.daemon.gateway.calling import ENDLESS, HELLO, data_of, error_of, official_client, strictly
from tests.daemon.gateway.in_process import gateway
from tests.dialects import CITY, WEATHER, save_tool_model

SHORT = {"seed": 1, "max_output_tokens": 12} | ENDLESS
END, QUOTE, THINK_END = 1, 3, 321
FORCED = {"seed": 1, "parallel_tool_calls": False, "chat_template_kwargs": {"thinking": False}}
FUNCTION = {"type": "function"} | WEATHER
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'},
}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
SKY = {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [FUNCTION]}
WEB = {"type": "web_search", "external_web_access": False}
CODEX = {
    "input": [
        {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": "Hi"}]}
        for role in ("developer", "developer", "user", "user")
    ],
    "tools": [FUNCTION | {"strict": False}, SKY, PATCH, SEARCH, WEB],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"turn": "1"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("models") / "Tiny", "hermes", blocks=2)


@pytest.fixture(scope="module")
def peer(model, tmp_path_factory):
    with gateway(model, tmp_path_factory.mktemp("peer"), blocks="0:2") as peer:
        yield peer


def post(peer, path, **fields):
    response = peer.http.post(f"/v1/{path}", json=fields)
    assert response.status_code == 200, response.text
    return data_of(response.text.split("\n")) if fields.get("stream") else response.json()


def respond(peer, **fields):
    """The output of a stream whose events are all well formed, and their types."""
    events = post(peer, "responses", **fields, stream=True)
    for event in events:
        strictly(ResponseStreamEvent, event)
    output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert output == events[-1]["response"]["output"]
    return output, {event["type"].removeprefix("response.") for event in events}


def answer(response):
    return response["usage"]["input_tokens"], [item["content"] for item in response["output"]]


def call_of(**fields):
    request = ResponseRequest.read(json.dumps(fields).encode())
    [call] = request.exchange("tiny", {}, Thinking(True, efforts=("low", "high")), ResponseStore()).calls
    return call


def test_codex_is_answered_and_its_tools_are_offered_as_functions(peer):
    assert respond(peer, **CODEX | SHORT)[0][0]["type"] == "message"
    tools = {tool.name: tool for tool in call_of(**CODEX).options.tools}
    assert list(tools) == ["weather", "sky__weather", "apply_patch", "tool_search"]
    assert tools["sky__weather"].description == "About the sky.\n\nToday's weather."
    assert 'start: "patch"' in tools["apply_patch"].description


@pytest.mark.parametrize("kind", ["file_search", "mcp", "code_interpreter", "image_generation", "web_search"])
def test_a_hosted_tool_that_a_program_asks_for_is_refused_by_name(peer, kind):
    refusal = peer.http.post("/v1/responses", json={"input": "Hi", "tools": [WEB, {"type": kind}]})
    assert error_of(refusal) == (400, "unsupported_parameter", "tools[1]") and kind in refusal.text


def test_restricting_the_calls_keeps_the_prompt_and_binds_every_choice(peer):
    tools = [{"type": "function", "function": each} for each in (WEATHER, {"name": "time", "strict": True})]
    asked = {"messages": HELLO, "tools": tools, "n": 2, "max_tokens": 80} | FORCED
    only_time = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    free, silent, bound = (
        post(peer, "chat/completions", **asked, tool_choice=choice) for choice in ("auto", "none", only_time)
    )
    for reply in (silent, bound):
        assert reply["usage"]["prompt_tokens"] == free["usage"]["prompt_tokens"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert [each["message"]["tool_calls"][0]["function"]["name"] for each in bound["choices"]] == ["time"] * 2


def test_ollamas_prefill_is_refused_unless_it_is_empty(peer):
    def ask(*more):
        fields = {"messages": [*HELLO, *more], "stream": False, "options": {"num_predict": 1}}
        return peer.http.post("/api/chat", json=fields).json()

    assert "messages[1] is not supported" in ask({"role": "assistant", "content": "Par"})["error"]
    assert ask({"role": "assistant", "content": ""})["prompt_eval_count"] == ask()["prompt_eval_count"]


def test_a_call_comes_back_in_its_namespace_and_goes_in_again(peer):
    [call], _ = respond(peer, input="Hi", tools=[SKY, WEB], tool_choice="required", **FORCED)
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "sky", "weather")
    [made] = call_of(input=[call]).messages[0].tool_calls
    assert made == ToolCall(call["call_id"], "sky__weather", call["arguments"])


def test_a_custom_tool_takes_free_text(peer):
    named = {"tool_choice": {"type": "custom", "name": "apply_patch"}, "logit_bias": {QUOTE: 3}}
    [call], events = respond(peer, input="Hi", tools=[FUNCTION, PATCH], **named, **FORCED)
    assert (call["type"], call["name"]) == ("custom_tool_call", "apply_patch")
    assert {"custom_tool_call_input.delta", "custom_tool_call_input.done"} < events
    assert not call["input"].startswith("{")
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    made, returned = call_of(input=[call, result]).messages
    assert json.loads(made.tool_calls[0].arguments) == {"input": call["input"]}
    assert returned == ChatMessage("tool", "Done", tool_call_id=call["call_id"])


@pytest.mark.parametrize("arguments", ['{"input": "a\\nb", "why": "c"}', '{"patch": "a\\nb"}', "a\nb"])
def test_a_custom_tools_text_is_found_however_the_model_wrapped_it(arguments):
    assert custom_input(arguments) == "a\nb"


def test_tools_that_a_search_found_or_an_item_brought_are_offered(peer):
    [call], _ = respond(peer, input="Hi", tools=[SEARCH], tool_choice="required", **FORCED)
    assert (call["type"], call["execution"]) == ("tool_search_call", "client")
    jsonschema.validate(call["arguments"], CITY)
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [SKY]}
    brought = {"type": "additional_tools", "role": "developer", "tools": [SKY, SKY | {"name": "functions"}]}
    later = call_of(input=[brought, *HELLO, call, found], tools=[SEARCH])
    assert [tool.name for tool in later.options.tools] == ["tool_search", "sky__weather", "weather"]
    assert [message.role for message in later.messages] == ["user", "assistant", "tool"]
    assert "sky__weather" in later.messages[-1].content


def test_another_agents_message_and_a_change_of_effort_are_read():
    parts = [{"type": "input_text", "text": "Do "}, {"type": "encrypted_content", "encrypted_content": "it"}]
    task = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    call = call_of(input=[task, update], reasoning={"effort": "low"})
    assert call.messages == [ChatMessage("user", "Do it")]
    assert call.options.chat_template_kwargs == {"reasoning_effort": "high"}


def test_reasoning_is_given_and_taken_back_in_each_form(peer):
    thinking = {"chat_template_kwargs": {"thinking": True}, "logit_bias": {THINK_END: -100}}
    [thought], events = respond(peer, **CODEX | SHORT | thinking | {"tools": []})
    text = thought["content"][0]["text"]
    assert text and "reasoning_summary_text.delta" in events
    for form in ("content", "summary", "encrypted_content"):
        chat = [{"type": "reasoning", form: thought[form]}, *HELLO]
        assert call_of(input=chat).messages[0].reasoning == text
    assert call_of(input=chat, reasoning={"context": "current_turn"}).messages[0].reasoning is None


def test_a_conversation_goes_on_by_id_by_reference_or_in_full(peer):
    first = post(peer, "responses", input=HELLO, instructions="Only for this turn", **SHORT)
    more = [{"role": "user", "content": "And then?"}]
    whole = post(peer, "responses", input=[*HELLO, *first["output"], *more], **SHORT)
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    referred = post(peer, "responses", input=[*HELLO, reference, *more], **SHORT)
    named = post(peer, "responses", input=more, previous_response_id=first["id"], **SHORT)
    assert answer(named) == answer(referred) == answer(whole) != answer(first)
    assert strictly(Response, named).previous_response_id == first["id"]


def test_a_streamed_call_is_answered_by_id(peer):
    with official_client(peer.url) as client:
        asked = {"model": "tiny", "input": "Hi", "tools": [SKY], "tool_choice": "required"}
        *_, last = client.responses.create(**asked, stream=True, extra_body=FORCED)
        assert client.responses.retrieve(last.response.id) == last.response
    [call] = last.response.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    named = post(peer, "responses", input=[result], previous_response_id=last.response.id, **SHORT)
    whole = post(
        peer, "responses", input=[{"role": "user", "content": "Hi"}, call.to_dict(), result], **SHORT
    )
    assert answer(named) == answer(whole)


@pytest.mark.parametrize("store", [False, True], ids=["never stored", "deleted"])
def test_a_response_that_is_not_held_gets_openais_errors(peer, store):
    response = post(peer, "responses", input="Hi", store=store, **SHORT)
    path = f"/v1/responses/{response['id']}"
    if store:
        assert peer.http.get(path).json() == response
        assert peer.http.delete(path).json() == {"id": response["id"], "object": "response", "deleted": True}
    assert error_of(peer.http.get(path)) == error_of(peer.http.delete(path)) == (404, "not_found", None)
    named = peer.http.post("/v1/responses", json={"input": "Hi", "previous_response_id": response["id"]})
    assert error_of(named) == (400, "previous_response_not_found", "previous_response_id")
    assert f"Previous response with id '{response['id']}' not found." in named.text
    referred = peer.http.post("/v1/responses", json={"input": [{"id": response["output"][0]["id"]}]})
    assert error_of(referred) == (404, "not_found", "input")


def test_a_tools_result_gives_one_answer_as_litellm_and_vercels_two_providers_send_it(peer):
    function = {
        "name": "weather",
        "parameters": {"$schema": "http://json-schema.org/draft-07/schema#"} | CITY,
    }
    called, asked = {"name": "weather", "arguments": '{"city":"Köln"}'}, {"tool_choice": "auto"} | ENDLESS
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": HELLO[0]["content"]}]},
        {"type": "function_call", "call_id": "call_1"} | called,
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
    ]
    response = post(peer, "responses", input=items, tools=[{"type": "function"} | function], **asked | SHORT)
    expected = response["usage"]["input_tokens"], response["output"][0]["content"][0]["text"]
    asked |= {"tools": [{"type": "function", "function": function}], "seed": 1, "max_tokens": 12}
    calls = [{"id": "call_1", "type": "function", "function": called}]
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Rain"}
    for nothing in ("", None):
        chat = [*HELLO, {"role": "assistant", "content": nothing, "tool_calls": calls}, result]
        reply = post(peer, "chat/completions", messages=chat, **asked)
        assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]) == expected


def test_a_schema_as_zod_writes_a_record_is_enforced(peer):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"enum": [1]}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | record
    form = {"type": "json_schema", "name": "response", "strict": True, "schema": schema}
    [message], _ = respond(peer, input="Hi", text={"format": form}, logit_bias={QUOTE: 3}, **FORCED)
    jsonschema.validate(json.loads(message["content"][0]["text"]), schema)


def test_an_overlong_prompt_is_worded_as_litellm_expects_and_keeps_our_advice(peer):
    message = peer.http.post("/v1/completions", json={"prompt": [5] * 3000}).json()["error"]["message"]
    assert message.startswith("This model's maximum context length is")
    assert "3000" in message and "2048" in message


@pytest.mark.parametrize("new", [0, 1])
def test_an_echo_scores_a_batch_of_prompts_as_transformers_does(peer, model, new):
    prompts = [[*range(5, 205)], [9, END, 7]]
    asked = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": new, "temperature": 0, "seed": 1}
    asked["logit_bias"] = {END: 100}  # lm-eval drops the last score, whichever token it is for
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    chunks = [chunk["choices"][0] for chunk in post(peer, "completions", **asked, stream=True)]
    for ids, choice in zip(prompts, post(peer, "completions", **asked)["choices"], strict=True):
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        scores, rivals = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert len(scores) == len(ids) + new and scores[0] is None and rivals[0] is None
        assert scores[1 : len(ids)] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.1)
        best = [max(each.values()) for each in rivals[1 : len(ids)]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=0.1)
        own = [chunk["logprobs"] for chunk in chunks if chunk["index"] == choice["index"]]
        assert [at for each in own for at in each["text_offset"]] == choice["logprobs"]["text_offset"]


def test_an_echo_is_the_prompt_and_then_the_answer(peer, model):
    text, asked = "Once upon 中文", {"seed": 1, "n": 2} | ENDLESS
    expected = [
        text + choice["text"] for choice in post(peer, "completions", prompt=text, **asked)["choices"]
    ]
    for prompt in (text, AutoTokenizer.from_pretrained(model).encode(text)):
        asked |= {"prompt": prompt, "echo": True}
        assert [choice["text"] for choice in post(peer, "completions", **asked)["choices"]] == expected
        chunks = [chunk["choices"][0] for chunk in post(peer, "completions", **asked, stream=True)]
        assert "".join(chunk["text"] for chunk in chunks if chunk["index"] == 1) == expected[1]


def test_an_editor_gets_the_middle_of_its_code(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = AutoTokenizer.from_pretrained(model := save_tool_model(tmp_path / "coder", "hermes"))
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(model)
    with gateway(model, tmp_path / "peer", blocks="0:1") as peer:
        asked = {"seed": 1, "n": 2} | ENDLESS
        filled = post(peer, "completions", prompt="def f(", suffix="): pass", **asked)
        spelt = post(peer, "completions", prompt="{}def f({}): pass{}".format(*markers), **asked)
    assert filled["choices"] == spelt["choices"]


def test_stop_tokens_end_an_answer_but_not_before_its_least_length(peer):
    asked = {"prompt": "Hi", "stop_token_ids": [66], "logit_bias": {66: 100}, "logprobs": 0, "seed": 1}
    for least in (0, 5):
        [choice] = post(peer, "completions", **asked, min_tokens=least)["choices"]
        assert (choice["finish_reason"], len(choice["logprobs"]["tokens"])) == ("stop", least)


def test_ollamas_fields_mean_what_they_do_there(peer):
    def said(**fields):
        reply = post(peer, "chat/completions", model="tiny", messages=HELLO, **ENDLESS, **fields)
        return reply["choices"][0]["message"]

    plain = {"max_tokens": 16, "temperature": 0}
    loading = {"num_ctx": 8192, "keep_alive": "5m", "num_thread": 4, "mirostat": 0, "verbosity": "low"}
    assert said(**plain, **loading) == said(**plain, options={"temperature": 2}) == said(**plain)
    options = {"num_predict": 16, "temperature": 0, "repeat_penalty": 0.2, "num_ctx": 8192}
    penalised = said(**plain, repetition_penalty=0.2)
    assert said(options=options) == said(**options) == penalised != said(**plain)
    for on in (False, True):
        assert (
            said(**plain, think=on) == said(**plain, chat_template_kwargs={"thinking": on}) != said(**plain)
        )


def test_half_an_emoji_is_read_as_a_replacement_character(peer):
    body = json.dumps({"input": "Hi \ud83d"} | SHORT)
    cut = peer.http.post("/v1/responses", content=body, headers={"content-type": "application/json"})
    assert answer(cut.json()) == answer(post(peer, "responses", input="Hi \ufffd", **SHORT))
