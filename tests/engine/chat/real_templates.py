"""The chat templates in llama.cpp's source package, each with a tokenizer that knows its markers."""

import functools
import os
import re
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.llama.build import source
from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.conversation import Conversation
from peerd.engine.chat.model_text import ModelText
from peerd.protocol.requests.events import Token
from peerd.protocol.requests.options import check_messages, check_options
from peerd.protocol.text.replies import ReplyParser, message_of

# By the format that each should be found to have. Those under None get Hermes's, from peerd's own words.
_TEMPLATES = {
    "apriel": "Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5",
    "command": "CohereForAI-c4ai-command-r7b-12-2024-tool_use Cohere2MoE",
    "command-plus": "CohereForAI-c4ai-command-r-plus-tool_use",
    "deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B llama-cpp-deepseek-r1",
    "deepseek-v3.1": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-v3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
    "functionary": "meetkai-functionary-medium-v3.1",
    "gemma": "google-gemma-4-31B-it",
    "gigachat": "GigaChat3.1-10B-A1.8B",
    "glm": "GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash poolside-Laguna-S-2.1 "
    "poolside-Laguna-XS-2.1 poolside-Laguna-XS.2",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "harmony": "openai-gpt-oss-120b llm-jp-llm-jp-4.1-8b-thinking",
    "hermes": "Bielik-11B-v3.0-Instruct MiMo-VL NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use Qwen-QwQ-32B "
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Reka-Edge "
    "ibm-granite-granite-4.0 ibm-granite-granite-4.1",
    "hy": "tencent-Hy3",
    "kimi": "Kimi-K2-Instruct Kimi-K2-Thinking moonshotai-Kimi-K2",
    "lfm": "LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL",
    "llama": "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct "
    "meta-llama-Llama-3.3-70B-Instruct",
    "minicpm": "openbmb-MiniCPM5-1B",
    "minimax": "MiniMax-M2",
    "mistral-args": "Mistral-Small-3.2-24B-Instruct-2506 mistralai-Ministral-3-14B-Reasoning-2512 "
    "unsloth-mistral-Devstral-Small-2507",
    "mistral-list": "mistralai-Mistral-Nemo-Instruct-2407",
    "nemotron": "NVIDIA-Nemotron-Nano-v2",
    "qwen-xml": "Qwen3-Coder Qwen3.5-4B NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 StepFun3.5-Flash LFM3",
    "seed": "ByteDance-Seed-OSS",
    "solar": "upstage-Solar-Open-100B",
    None: "google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B GigaChat3-10B-A1.8B "
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
}
FORMAT_OF = {name: found for found, names in _TEMPLATES.items() for name in names.split()}
ONE_OF_EACH = [names.split()[0] for names in _TEMPLATES.values()]
# Their own formats have no row, so they get Hermes's too, and their reasoning stays in the content.
UNKNOWN = [
    *("Apertus-8B-Instruct", "IFM-K2-Horizon", "Kimi-K3", "MiniMax-M1", "MiniMax-M3", "muse-glimmer"),
    *("muse-spark", "meetkai-functionary-medium-v3.2", "thinkingmachines-Inkling"),
    "thinkingmachines-Inkling-2-Small",
]
# For speech or translation, for a family that is refused, or in need of variables of their own.
NOT_RUN = re.compile("-tts|-ASR|translategemma|rwkv|firefunction")
END = 256
_MARKER = (
    r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|</?[\w:]*(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]+\]|｜DSML｜"
)
_TURN_END = re.compile(
    r"<eos>|<\|(im_end|eot_id|eom_id|end_of_text|END_OF_TURN_TOKEN|START_OF_TURN_TOKEN|observation|call|calls|message_sep)\|>"
    r"|<.end.of.sentence.>|<seed:eos>|\[e~\[|<SPECIAL_12>|<\|tool_response>|<end_of_turn>|\n\n<sep>"
    r"|<.hy_eos|</assistant>|<\|role_end\|>"
    r"|<\|end\|>(?!<\|(start|begin)\|>assistant)"
)


def paths():
    return {path.stem: path for path in (source() / "models" / "templates").glob("*.jinja")}


@functools.cache
def template(name):
    return ChatTemplate(paths()[name].read_text(), {"bos_token": "<bos>", "eos_token": "<eos>"})


@functools.cache
def _conversation(name):
    return Conversation(template(name), template(name))


@functools.cache
def text_of(name, special=True):
    """Its tokens are bytes and, if `special`, the markers."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = sorted(set(re.findall(_MARKER, template(name).source))) if special else []
    tokenizer.add_special_tokens(["<eos>", *markers])
    model = SimpleNamespace(vocabulary=tokenizer.get_vocab_size(), end_tokens=(END,))
    return ModelText(tokenizer, _conversation(name), model)


def render(name, messages, special=True, **options):
    return text_of(name, special).render_chat(check_messages(messages), check_options(options))


def answer_in(later, prompt):
    """What a later prompt shows as the answer to `prompt`, whose last message ends with a question mark."""
    later, prompt = later.rpartition("?")[2], prompt.rpartition("?")[2]
    if "Write 'Action:'" in later:  # Command R+ ends each prompt with a passing system message
        later, prompt = (text.partition("<|CHATBOT_TOKEN|>")[2] for text in (later, prompt))
    shared = os.path.commonprefix([prompt, later])  # noqa: RUF071
    if shared != prompt and shared.rfind("<") > shared.rfind(">"):
        shared = shared.rpartition("<")[0]
    return _TURN_END.split(later.removeprefix(shared))[0]


def tokens_of(text, ids):
    tokens, start = [], 0
    for end, token in enumerate(ids, 1):
        piece = text.decode(ids[start:end])
        if not piece.endswith("\ufffd"):
            tokens.append(Token(token, piece))
            start = end
    return tokens


def parse(form, tokens, finish="stop"):
    parser = ReplyParser(form)
    return message_of(
        part for token in [*tokens, Token(END, "", finish=finish)] for part in parser.push(token)
    )
