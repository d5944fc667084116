"""lm-eval scores a small task through the gateway and on transformers."""

import json

import pytest
from huggingface_hub import snapshot_download

from tests.clients.running import INSTALLED, run, serving
from tests.daemon.gateway.calling import KEY
from tests.models import CHAT_MODEL

QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a kind of cheese"], 0),
    ("Bees make", ["bricks", "honey", "the weather"], 1),
    ("A week has seven", ["wheels", "oceans", "days"], 2),
    ("When water is very cold, it turns into", ["ice", "steam", "wood"], 0),
    ("Seventeen times three is", ["41", "51", "61"], 1),
    ("The German name for Cologne is", ["Wien", "München", "Köln"], 2),
    ("Tom walked to the market and back. " * 20 + "By then his legs were", ["tired", "purple", "Tuesday"], 0),
    ("The opposite of early is", ["green", "late", "soon"], 1),
]


def save_task(folder):
    rows = [dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUESTIONS]
    (folder / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "small.yaml").write_text(json.dumps(task))


def evaluate(home, kind, arguments):
    """The accuracy, each choice's log-likelihood, and whether each is the greedy answer."""
    command = [INSTALLED / "lm-eval" / "bin" / "lm_eval", "--model", kind, "--model_args", arguments]
    command += ["--tasks", home / "small.yaml", "--batch_size", "8", "--device", "cpu"]
    run(*command, "--log_samples", "--output_path", home / kind, home=home, OPENAI_API_KEY=KEY)
    [file] = (home / kind).rglob("samples_*.jsonl")
    samples = [json.loads(line) for line in file.read_text().splitlines()]
    scores, greedy = zip(*(each for sample in samples for each in sample["filtered_resps"]), strict=True)
    return [sample["acc"] for sample in samples], list(map(float, scores)), greedy


def test_a_task_is_scored_as_on_transformers(tmp_path):
    model = snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.safetensors"])
    save_task(tmp_path)
    with serving(model, "0:15", "15:30", "--alias", "smol") as url:
        arguments = f"model=smol,base_url={url}/completions,tokenizer={model},tokenizer_backend=huggingface"
        marks, scores, greedy = evaluate(tmp_path, "local-completions", arguments)
    right_marks, right_scores, right_greedy = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32")
    print(
        sum(marks), "right; largest gap", max(abs(a - b) for a, b in zip(scores, right_scores, strict=True))
    )
    assert (marks, greedy) == (right_marks, right_greedy) and len(set(greedy)) == 2
    assert scores == pytest.approx(right_scores, abs=0.05)
