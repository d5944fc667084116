"""The tokens with which a model is asked to fill in the middle of a text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# The markers of the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # CodeLlama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]"),  # Codestral, whose middle follows the prefix unmarked
)
# A chat model's config may name only the end of a turn, and some models go on to the next file.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|EOT|>", "\u2581<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>", "<reponame>"),
)


class Infilling(NamedTuple):
    markers: Sequence[int]
    ends: frozenset[int]

    def arrange(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before, after, *middle = self.markers
        return [before, *prefix, after, *suffix, *middle] if middle else [after, *suffix, before, *prefix]


def find_infilling(id_of: Callable[[str], int | None], stated: Sequence[int]) -> Infilling | None:
    """A GGUF file may have `stated` markers. Known ones come first, since it does not say their order."""

    def known(names: Sequence[str]) -> list[int]:
        return [token for name in names if (token := id_of(name)) is not None]

    markers = next((ids for names in _MARKERS if len(ids := known(names)) == len(names)), stated)
    return Infilling(markers, frozenset([*markers, *known(_ENDS)])) if markers else None
