"""The program that `grammar_trial.py` starts. It imports nothing of peerd, so that it starts quickly.

Each line of its input is a grammar, and each line of its output a verdict. It dies of SIGPROF when one
takes too long, and exits when its input ends, as that does even if the peer is killed.
"""

import json
import os
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper


class Bytes:
    """Stands in for the model's tokenizer, which would take longer to index than most schemas to compile."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, size: int) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"\xff<end>", *[b""] * size]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main(seconds: float, symbols: int, vocabulary: int, stack_bytes: int) -> None:
    tokens = LLTokenizer(TokenizerWrapper(Bytes(vocabulary)), slices=[])
    limits = LLParserLimits(max_grammar_size=symbols, verbose_errors=False)

    def judge(grammar: str) -> None:
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some of the work waits for the first mask
        signal.setitimer(signal.ITIMER_PROF, 0)
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        print(json.dumps([problems[:1], time.process_time() - started]), flush=True)

    threading.stack_size(stack_bytes)
    threading.excepthook = lambda _: os._exit(1)
    for line in sys.stdin:
        threading.Thread(target=judge, args=[json.loads(line)]).start()
    os._exit(0)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
