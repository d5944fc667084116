"""A model that fits on none of its peers: `python -m bench.full_size`. It needs 22 GB of RAM and 26 of disk.

It writes a Q4_K_M file with the shape of Qwen3-30B-A3B and random weights. Three peers with `--memory 8GB`
place themselves and stream. During a second answer one is killed and started again, and the tokens must be
the same. Times to ready are beside the time that reading the peer's part takes just before. With `--third`
it only writes a file with a third of the blocks and prints its path, for `bench.speed --model`.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from bench.llama.build import HOME, source
from bench.memory import peak_bytes
from bench.report import Conditions, duration, note, parser_for, print_heading, print_table, verdict
from bench.speed.contenders import on_swarm
from bench.streams import Prompts, Trace, follow, request
from bench.swarm import LocalSwarm, local_swarm
from peerd.daemon.admin.commands import ask_peer
from peerd.engine import native
from peerd.engine.files.checkpoint import outline_checkpoint
from peerd.protocol.doctor.status import Status

BLOCKS, WIDTH, VOCABULARY = 48, 2048, 151_936
HEADS, CACHE_HEADS, HEAD_SIZE = 32, 4, 128
EXPERTS, CHOSEN, INNER = 128, 8, 768
MEMORY_BYTES, PEERS = 8_000_000_000, 3
PROMPT, TOKENS = 512, 64

Tensor = tuple[str, Type, tuple[int, ...]]


def tensors(blocks: int) -> Iterator[Tensor]:
    yield "token_embd", Type.Q4_K, (VOCABULARY, WIDTH)
    yield "output", Type.Q6_K, (VOCABULARY, WIDTH)
    yield "output_norm", Type.F32, (WIDTH,)
    for block in range(blocks):
        # Q4_K_M spends more bits on the first and last eighth of the blocks, and on a third of the rest.
        wide = not blocks // 8 <= block < 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
        chosen = Type.Q6_K if wide else Type.Q4_K
        for name, kind, shape in [
            *((f"{part}_norm", Type.F32, (WIDTH,)) for part in ("attn", "ffn")),
            *((f"attn_{part}_norm", Type.F32, (HEAD_SIZE,)) for part in "qk"),
            ("attn_q", Type.Q4_K, (HEADS * HEAD_SIZE, WIDTH)),
            ("attn_k", Type.Q4_K, (CACHE_HEADS * HEAD_SIZE, WIDTH)),
            ("attn_v", chosen, (CACHE_HEADS * HEAD_SIZE, WIDTH)),
            ("attn_output", Type.Q4_K, (WIDTH, HEADS * HEAD_SIZE)),
            ("ffn_gate_inp", Type.F32, (EXPERTS, WIDTH)),
            *((f"ffn_{part}_exps", Type.Q4_K, (EXPERTS, INNER, WIDTH)) for part in ("gate", "up")),
            ("ffn_down_exps", chosen, (EXPERTS, WIDTH, INNER)),
        ]:
            yield f"blk.{block}.{name}", kind, shape


def random_values(
    random: np.random.Generator, name: str, kind: Type, shape: tuple[int, ...]
) -> NDArray[np.generic]:
    """The embeddings are large beside the blocks' outputs, so that tokens spread over the experts."""
    if kind == Type.F32:
        return random.normal(len(shape) == 1, 0.02, shape).astype(np.float32)
    stored = gguf.quant_shape_to_byte_shape(shape, kind)
    values = random.bit_generator.random_raw(int(np.prod(stored)) // 8).view(np.uint8)
    blocks = values.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Type.Q6_K:
        blocks[:, -2:] = np.array([4e-6], np.float16).view(np.uint8)
    else:
        step = 1e-2 if name == "token_embd" else 2e-5
        blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)  # the weights' mean is zero
    return values.reshape(stored)


def describe(writer: gguf.GGUFWriter, blocks: int) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(blocks)
    writer.add_context_length(40_960)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(6144)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(CACHE_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(INNER)
    for key, field in gguf.GGUFReader(source() / "models" / "ggml-vocab-qwen2.gguf").fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)


def write(blocks: int) -> Path:
    path = HOME / "shapes" / f"qwen3-30b-a3b-{blocks}-blocks-Q4_K_M.gguf"
    if not path.exists():
        note(f"writing {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial, random = path.with_suffix(".partial"), np.random.default_rng(0)
        writer = gguf.GGUFWriter(partial, "qwen3moe")
        describe(writer, blocks)
        for name, kind, shape in tensors(blocks):
            size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
            writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors(blocks):
            writer.write_tensor_data(random_values(random, *tensor))
        writer.close()
        partial.rename(path)
    return path


def forget(path: Path) -> None:
    """Empties the system's cache of the file, so that it is read from the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading_speed(path: Path, buffer_bytes: int) -> float:
    """Of a third of the file, in bytes a second, through a buffer of that size."""
    forget(path)
    buffer, total = np.empty(buffer_bytes, np.uint8), path.stat().st_size // PEERS
    started = time.monotonic()
    with path.open("rb", buffering=0) as file:
        for done in range(0, total, 1 << 20):
            file.readinto(buffer[done % buffer_bytes :][: 1 << 20].data)
    seconds = time.monotonic() - started
    forget(path)
    return total / seconds


def start(swarm: LocalSwarm, path: Path) -> list[list[str]]:
    """In turn, since they share one disk. The first hashes the file, unless an earlier run has."""
    outline, rows = outline_checkpoint(str(path), lambda *_: None), []
    for number in range(1, PEERS + 1):
        into_memory, plain = reading_speed(path, MEMORY_BYTES), reading_speed(path, 1 << 20)
        started = time.monotonic()
        peer = swarm.launch("auto", "--memory", str(MEMORY_BYTES), "--threads", "2").wait_ready()
        seconds, status = time.monotonic() - started, ask_peer(peer.state_dir, "status", Status)
        (blocks,) = (each.blocks for each in status.peers if each.id == peer.id and each.blocks)
        part = native.footprint(outline.config).weights(blocks)
        target = 2 * part / plain + 3
        rows += [
            [f"Peer {number} is ready", duration(seconds), verdict(duration(target), seconds <= target)],
            [f"Reading as much as its {blocks} into memory", duration(part / into_memory), ""],
        ]
        note(" ".join(rows[-2]))
    return rows


def stream(swarm: LocalSwarm, conditions: Conditions) -> list[list[str]]:
    prompt, options = Prompts().cold(PROMPT), request(TOKENS, temperature=1, seed=1)
    calm = on_swarm(swarm.invite, lambda client: follow(client, prompt, options))
    note("the route was " + ", ".join(f"{leg.start}:{leg.end}" for leg in calm.routes[0].legs))
    peaks = [peak_bytes(peer) for peer in swarm.peers]

    def kill_and_start(trace: Trace) -> None:
        if len(trace.ids) == TOKENS // 4:
            swarm.peers[1].kill()
            swarm.peers[1].launch()

    disturbed = on_swarm(
        swarm.invite, lambda client: follow(client, prompt, options, on_token=kill_and_start)
    )
    conditions.require(len(disturbed.routes) > 1, "the kill caused no new route")
    conditions.require(disturbed.ids == calm.ids, "the kill changed the tokens")
    conditions.require(len(set(calm.ids)) > TOKENS // 2, "the answer repeats itself, so it reads few experts")
    peak = max(*peaks, *map(peak_bytes, swarm.peers))
    return [
        [f"Reading {PROMPT} tokens", f"{PROMPT / calm.first_token_seconds:.1f} a second", ""],
        ["Decoding", f"{calm.decode_rate:.1f} a second", ""],
        ["Pause from the kill", duration(disturbed.longest_pause(0)), ""],
        ["Largest peak memory", f"{peak / 1e9:.2f} GB", verdict("8 GB", peak <= MEMORY_BYTES)],
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--third", action="store_true")
    if parser.parse_args().third:
        return print(write(BLOCKS // 3))
    path, conditions = write(BLOCKS), Conditions()
    with local_swarm(path) as swarm:
        rows = start(swarm, path)
        status = ask_peer(swarm.peers[0].state_dir, "status", Status)
        conditions.require(status.ready, "the peers do not cover the model")
        rows += stream(swarm, conditions)
    print_heading(f"{path.stat().st_size / 1e9:.1f} GB on {PEERS} peers")
    print_table(["", "Figure", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
