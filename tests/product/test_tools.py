"""Schemas and tool calls through the Python client, on real peers."""

import itertools
import json

import jsonschema
import pytest

from bench.swarm import local_swarm
from peerd.client import CallArguments, CallStarted, InvalidRequest, connect
from tests.dialects import CITY, WEATHER, save_tool_model
from tests.engine.chat.real_templates import template
from tests.models import save_tiny_llama
from tests.product.harness import rig, start_rigged, wait_held

ASK = [{"role": "user", "content": "Weather?"}]
CITIES = {"type": "array", "items": CITY, "minItems": 3, "maxItems": 3, "$defs": CITY["$defs"]}
CALLING = {
    "tools": [WEATHER],
    "tool_choice": {"name": "weather"},
    "chat_template_kwargs": {"thinking": False},
}


async def test_a_schema_survives_the_loss_of_its_tail_and_then_of_its_entry(tiny_model):
    request = {"messages": ASK, "json_schema": CITIES, "seed": 1}
    with local_swarm(tiny_model) as swarm:
        entry, *holders = start_rigged(swarm, "none", "0:6", "0:6")
        async with connect(entry.invite) as client:
            async with client.generate(**request) as undisturbed:
                expected = [token async for token in undisturbed]
            jsonschema.validate(json.loads(undisturbed.message.content), CITIES)
            assert undisturbed.result.finish_reason == "stop"
            for holder in holders:
                rig(holder, hold=undisturbed.result.prompt_tokens + 5)
            async with client.generate(**request) as stream:
                route = await anext(stream.events())
                tail, spare = sorted(holders, key=lambda holder: holder.id != route.legs[-1].peer)
                wait_held(tail)
                rig(spare, hold=undisturbed.result.prompt_tokens + 30)
                tail.kill()
                wait_held(spare)
                entry.kill()
                rig(spare, hold=None)
                assert [token async for token in stream] == expected


async def test_a_call_streams_goes_back_into_the_chat_and_may_span_a_sessions_calls(tmp_path):
    with local_swarm(save_tool_model(tmp_path, "mistral-args")) as swarm:
        [peer] = start_rigged(swarm, "0:1")
        async with connect(peer.invite) as client:
            async with client.generate(messages=ASK, seed=2, **CALLING) as stream:
                started, *pieces = [part async for part in stream.parts()]
            [call] = stream.message.tool_calls
            assert started == CallStarted(0, call.id, "weather")
            assert len(pieces) > 1
            assert pieces == [CallArguments(0, piece.text) for piece in pieces]
            assert "".join(piece.text for piece in pieces) == call.arguments
            jsonschema.validate(json.loads(call.arguments), CITY)

            chat = [*ASK, stream.message, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
            async with client.generate(messages=chat, **CALLING) as second:
                await second.text()
            assert second.message.tool_calls[0].id != call.id

            async with client.session(1024, seed=2) as session:
                async with session.generate(messages=ASK, max_new_tokens=3, **CALLING) as beginning:
                    await beginning.text()
                with pytest.raises(InvalidRequest, match="give a new prompt"):
                    async with session.generate(json_schema=CITY):
                        pass
                async with session.generate(**CALLING) as rest:
                    await rest.text()
            assert [each.arguments for each in rest.message.tool_calls] == [call.arguments]

            with pytest.raises(InvalidRequest, match="give messages"):
                async with client.generate("Hi", tools=[WEATHER]):
                    pass


@pytest.mark.parametrize("name", ["Qwen3-Coder", "google-gemma-2-2b-it"], ids=["own", "fallback"])
async def test_each_turn_of_an_agent_computes_only_what_is_new(tmp_path, name):
    save_tiny_llama(tmp_path, blocks=1, max_position_embeddings=8192)
    (tmp_path / "chat_template.jinja").write_text(template(name).source)
    chat, results = [{"role": "system", "content": "Be brief."}, *ASK], []
    with local_swarm(tmp_path) as swarm:
        [peer] = start_rigged(swarm, "0:1")
        async with connect(peer.invite) as client:
            for turn in range(10):
                choice = {"name": "weather"} if turn % 2 else "required"
                options = {"tool_choice": choice, "parallel_tool_calls": False, "seed": turn}
                async with client.generate(messages=chat, tools=[WEATHER], **options) as stream:
                    await stream.text()
                [call] = stream.message.tool_calls
                jsonschema.validate(json.loads(call.arguments), CITY)
                chat += [
                    stream.message,
                    {"role": "tool", "tool_call_id": call.id, "content": f"{turn} degrees"},
                ]
                results.append(stream.result)
    # A random model spaces and spells its call as no template does, so that much is computed again.
    for earlier, later in itertools.pairwise(results):
        assert earlier.prompt_tokens <= later.cached_tokens < later.prompt_tokens
