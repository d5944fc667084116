"""Embeddings beside sentence-transformers', and a token stream meanwhile: `python -m bench.embeddings`.

One peer holds a chat model and the encoder. It is asked through HTTP, for base64 as the openai package asks,
and sentence-transformers is called in this process, with as many threads. They take turns at the same texts,
which are cut from Python's own documentation, and their vectors must agree. Then a chat is streamed alone,
and again while passages are embedded without a break.
"""

import base64
import itertools
import random
import re
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import httpx
import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from bench.recovery import MODEL
from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.swarm import local_swarm
from peerd.engine.hardware.resources import usable_cores

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]

_LEAST_COSINE = 0.9999
_STREAMED_TOKENS = 64
_PASSAGES = "64 passages of 40 to 120 words"
# Requests, texts in each, and the fewest and most words in a text.
_WORKLOADS = {
    "A query at a time": (30, 1, 4, 14),
    "256 sentences": (1, 256, 5, 30),
    _PASSAGES: (1, 64, 40, 120),
}


def requests_of(workload: str) -> list[list[str]]:
    requests, texts, fewest, most = _WORKLOADS[workload]
    words, choose = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), random.Random(0)

    def text() -> str:
        start = choose.randrange(len(words) - most)
        return " ".join(words[start : start + choose.randint(fewest, most)])

    return [[text() for _ in range(texts)] for _ in range(requests)]


def through_gateway(http: httpx.Client, texts: list[str]) -> Vectors:
    response = http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})
    items = response.raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def compare(ours: Embed, theirs: Embed, rounds: int, conditions: Conditions) -> None:
    rows, ratios = [], []
    for workload in _WORKLOADS:
        note(workload)
        requests, vectors = requests_of(workload), {}
        rates: dict[Embed, list[float]] = {ours: [], theirs: []}
        for number in range(rounds + 1):  # the first warms up
            for embed in (ours, theirs) if number % 2 else (theirs, ours):
                began = time.perf_counter()
                vectors[embed] = np.concatenate([embed(texts) for texts in requests])
                rates[embed] += [len(vectors[embed]) / (time.perf_counter() - began)] if number else []
        cosine = float(torch.cosine_similarity(*map(torch.from_numpy, vectors.values())).min())
        conditions.require(cosine >= _LEAST_COSINE, f"{workload}: a cosine was only {cosine}")
        ratios.append(statistics.median(np.divide(rates[ours], rates[theirs])))
        speeds = [f"{statistics.median(each):.0f}" for each in rates.values()]
        rows.append([workload, *speeds, f"{ratios[-1]:.2f}", f"{cosine:.6f}"])
    print_table(["Workload", "peerd, texts/s", "sentence-transformers", "Ratio", "Least cosine"], rows)
    print(f"\n{verdict('At least as fast as sentence-transformers', min(ratios) >= 1)}")


def pauses_of_stream(http: httpx.Client) -> list[float]:
    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
    body = {"messages": messages, "max_tokens": _STREAMED_TOKENS, "ignore_eos": True, "temperature": 0}
    with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        lines = response.raise_for_status().iter_lines()
        times = [time.perf_counter() for line in lines if re.search(r'"content":"[^"]', line)]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def stream_meanwhile(http: httpx.Client) -> None:
    [passages], done = requests_of(_PASSAGES), threading.Event()

    def embed_until_done() -> None:
        while not done.is_set():
            through_gateway(http, passages)

    pauses = {"Alone": pauses_of_stream(http)}
    with ThreadPoolExecutor(1) as pool:
        embedding = pool.submit(embed_until_done)
        try:
            pauses["While embedding"] = pauses_of_stream(http)
        finally:
            done.set()
        embedding.result()
    rows = [[name, f"{len(each) / sum(each):.1f}", duration(max(each))] for name, each in pauses.items()]
    print_table(["A token stream", "Tokens/s", "Longest pause"], rows)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--embedding", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    conditions = Conditions()
    with local_swarm(arguments.model) as swarm:
        options = [f"--embedding={arguments.embedding}", f"--threads={arguments.threads}"]
        peer = swarm.launch("auto", "--http=127.0.0.1:0", *options)
        reference = SentenceTransformer(arguments.embedding, device="cpu")
        url = peer.wait_ready().url
        print_heading(f"{arguments.embedding} with {arguments.threads} threads")
        with httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
            compare(partial(through_gateway, http), reference.encode, arguments.rounds, conditions)
            stream_meanwhile(http)
    conditions.exit()


if __name__ == "__main__":
    main()
