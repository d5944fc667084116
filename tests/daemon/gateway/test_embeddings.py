"""`/v1/embeddings` and `/api/embed`, and how requests share the encoder."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import ollama
import pytest
import trio
from langchain_openai import OpenAIEmbeddings
from trio.testing import wait_all_tasks_blocked

from bench.swarm import program
from peerd.daemon import run_peer
from peerd.daemon.compute import open_compute_thread
from peerd.daemon.gateway.embeddings import Embeddings
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.openai.embeddings import EmbeddingRequest
from peerd.engine.embedding.encoder import load_encoder
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from tests.daemon.gateway.calling import KEY, error_of, official_client
from tests.daemon.gateway.in_process import LOCAL, gateway
from tests.encoders import CLOSING, MAX_TOKENS, OPENING, WIDTH, save_encoder

PATH = "/v1/embeddings"
TEXTS = ["a", "the longest of them", "ab", "between"]
FULL = "a" * (MAX_TOKENS - 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(scope="module")
def encoder(folder):
    return load_encoder(folder, 1, lambda *_: None, lambda _: None)


@pytest.fixture(scope="module")
def peer(tiny_model, folder, tmp_path_factory):
    with gateway(tiny_model, tmp_path_factory.mktemp("state"), embedding=folder) as peer:
        yield peer


def alone(encoder, texts):
    rows = [encoder.inputs.row(text, "it", truncate=False) for text in texts]
    return np.concatenate([encoder.encode([row], lambda: False) for row in rows])


def vectors_of(peer, **fields):
    return np.array([item["embedding"] for item in peer.http.post(PATH, json=fields).json()["data"]])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_the_openai_package_gets_each_inputs_vector_in_order(peer, folder, encoder, options):
    with official_client(peer.url) as client:
        client._strict_response_validation = bool(options)  # its own types do not allow for base64
        reply = client.embeddings.create(model=folder, input=TEXTS * 150, user="me", **options)
    assert [item.index for item in reply.data] == list(range(600))
    expected = np.tile(alone(encoder, TEXTS), (150, 1))
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (folder, 5100, 5100)


def test_langchain_works_once_it_sends_text(peer, folder, encoder):
    client = OpenAIEmbeddings(
        model=folder, base_url=f"{peer.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    np.testing.assert_allclose(client.embed_documents(TEXTS), alone(encoder, TEXTS), atol=1e-5)


def test_the_ollama_package_finds_the_encoder_and_gets_its_vectors(peer, folder, encoder):
    llama, expected = ollama.Client(peer.url, trust_env=False), alone(encoder, TEXTS)
    name = llama.list().models[-1].model
    assert (name, llama.show(name).capabilities, llama.pull(name).status) == (
        folder,
        ["embedding"],
        "success",
    )
    reply = llama.embed(f"{name}:latest", TEXTS, keep_alive="5m", options={"num_ctx": 8192})
    np.testing.assert_allclose(reply.embeddings, expected, atol=1e-5)
    np.testing.assert_allclose(llama.embeddings(name, TEXTS[0]).embedding, expected[0], atol=1e-5)
    assert (reply.prompt_eval_count, llama.embed(name).embeddings) == (34, [])
    assert np.shape(llama.embed(name, "a", dimensions=4).embeddings) == (1, 4)


def test_ollamas_route_cuts_a_long_text_unless_told_not_to(peer, folder, encoder):
    llama = ollama.Client(peer.url, trust_env=False)
    np.testing.assert_allclose(llama.embed(folder, FULL + "b").embeddings, alone(encoder, [FULL]), atol=1e-5)
    with pytest.raises(ollama.ResponseError, match=r"input has 25 tokens.*400"):
        llama.embed(folder, FULL + "b", truncate=False)


def test_a_string_and_its_tokens_give_one_vector(peer, encoder):
    tokens = [OPENING, 4, CLOSING]
    for given in ("a", tokens, [tokens]):
        np.testing.assert_allclose(vectors_of(peer, input=given), alone(encoder, ["a"]), atol=1e-5)


def test_fewer_dimensions_are_the_first_and_have_unit_length(peer):
    whole, cut = vectors_of(peer, input=FULL)[0, :4], vectors_of(peer, input=FULL, dimensions=4)[0]
    np.testing.assert_allclose(cut, whole / np.linalg.norm(whole), atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "code", "param", "words"),
    [
        ({"input": ["a", FULL + "a"]}, "context_length_exceeded", "input", "input[1] has 25 tokens"),
        ({"input": "a " * 10**6}, "context_length_exceeded", "input", "2,000,000 characters"),
        ({"input": [OPENING, *[4] * 30, CLOSING]}, "context_length_exceeded", "input", "32 tokens"),
        ({"input": [[9, 11]]}, "invalid_request", "input", "check_embedding_ctx_length=False"),
        ({"input": [OPENING, 15339, CLOSING]}, "invalid_request", "input", "not this model's"),
        ({"input": [OPENING, -1, CLOSING]}, "invalid_request", "input", "not this model's"),
        ({"input": [[]]}, "invalid_request", "input", "not this model's"),
        ({"input": []}, "invalid_request", "input", "empty"),
        ({"input": None}, "invalid_request", "input", "missing"),
        ({"input": ["a", 1]}, "invalid_request", "input[1]", "str"),
        ({"input": ["a"] * 2049}, "invalid_request", "input", "at most 2,048"),
        ({"input": [FULL] * 500}, "invalid_request", "input", "several requests"),
        ({"dimensions": 0}, "invalid_request", "dimensions", f"1 to {WIDTH}"),
        ({"dimensions": WIDTH + 1}, "invalid_request", "dimensions", f"1 to {WIDTH}"),
        ({"encoding_format": "int8"}, "invalid_request", "encoding_format", "int8"),
        ({"input_type": "query"}, "unsupported_parameter", "input_type", "Leave it out"),
    ],
)
def test_a_bad_request_is_told_why(peer, monkeypatch, fields, code, param, words):
    monkeypatch.setattr(limits, "EMBEDDING_TOKENS", 10000)
    response = peer.http.post(PATH, json={"input": "a"} | fields)
    assert error_of(response) == (400, code, param)
    assert words in response.json()["error"]["message"]


async def test_it_needs_http_and_counts_against_the_memory(tiny_model, folder, encoder):
    for options, message in [
        ({"http": None}, "--embedding is served over HTTP"),
        ({"memory": encoder.memory - 1}, "--embedding .* needs .* raise --memory"),
        ({"memory": encoder.memory + 1}, "--embedding takes another"),
    ]:
        with pytest.raises(SetupError, match=message):
            async with run_peer(tiny_model, embedding=folder, **LOCAL | options):
                pass


@contextmanager
def held(encoder, monkeypatch):
    """Embeddings whose first batch runs until it is abandoned or released."""
    encode, begun, released, sizes = encoder.encode, trio.Event(), threading.Event(), []
    loop = trio.lowlevel.current_trio_token()

    def slowly(rows, is_abandoned):
        sizes.append(len(rows))
        loop.run_sync_soon(begun.set)
        while len(sizes) == 1 and not is_abandoned() and not released.wait(0.001):
            pass
        return encode(rows, is_abandoned)

    monkeypatch.setattr(encoder, "encode", slowly)
    with open_compute_thread() as thread:
        yield Embeddings("tiny", encoder, thread, trio.Event()), begun, released, sizes


async def embed(embeddings, count):
    return await embeddings.embed([FULL] * count, truncate=False, dimensions=None)


async def test_a_query_overtakes_a_bulk_request(encoder, monkeypatch):
    with held(encoder, monkeypatch) as (embeddings, begun, released, sizes):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(embed, embeddings, 105)
            await begun.wait()
            nursery.start_soon(embed, embeddings, 1)
            await wait_all_tasks_blocked()
            released.set()
    assert sizes == [21, 21, 1, 21, 21, 21]


async def test_a_full_queue_refuses_until_a_client_leaves_and_its_work_ends(encoder, monkeypatch):
    monkeypatch.setattr(limits, "EMBEDDING_REQUESTS", 1)
    with held(encoder, monkeypatch) as (embeddings, begun, _, sizes):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(embed, embeddings, 105)
            await begun.wait()
            with pytest.raises(ApiError) as refusal:
                await embed(embeddings, 1)
            nursery.cancel_scope.cancel()
        await embed(embeddings, 1)
    assert (refusal.value.status, sizes) == (429, [21, 1])


def test_a_draining_peer_answers_what_it_began_and_takes_no_more(tiny_model, folder, tmp_path, monkeypatch):
    begun, released, reply = threading.Event(), threading.Event(), EmbeddingRequest.reply

    def slowly(*arguments):
        begun.set()
        released.wait(60)
        return reply(*arguments)

    monkeypatch.setattr(EmbeddingRequest, "reply", slowly)
    with gateway(tiny_model, tmp_path, embedding=folder) as peer, ThreadPoolExecutor(1) as pool:
        running = pool.submit(vectors_of, peer, input=TEXTS * 150)
        begun.wait(60)
        with subprocess.Popen([program("swarmctl"), "drain", f"--state-dir={tmp_path}"]) as drain:
            while (refusal := peer.http.post(PATH, json={"input": FULL * 2})).status_code == 400:
                time.sleep(0.02)
            with pytest.raises(subprocess.TimeoutExpired):
                drain.wait(0.5)
            released.set()
        assert (refusal.status_code, running.result().shape) == (503, (600, WIDTH))


async def test_a_stopping_peer_ends_running_and_waiting_requests(encoder, monkeypatch):
    async def refused():
        with pytest.raises(ApiError, match="this peer is stopping"):
            await embed(embeddings, 105)

    with held(encoder, monkeypatch) as (embeddings, begun, _, sizes):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refused)
            nursery.start_soon(refused)
            await begun.wait()
            await embeddings.stop()
    assert sizes == [21]
