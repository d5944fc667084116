"""What `/api/tags`, `/api/ps` and `/api/show` say of the swarm's models."""

import hashlib
from collections.abc import Iterator

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.models import Model
from peerd.daemon.gateway.ollama.replies import timestamp
from peerd.daemon.gateway.service import Service
from peerd.protocol.membership.models import nearest
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import holders_of

_FAMILY = "peerd"  # Clients use it only to find the other keys of `model_info`.
_NEVER = "2999-01-01T00:00:00Z"


def tags(service: Service) -> list[Json]:
    return [tag for tag, _ in _tags_and_contexts(service)]


def running(service: Service) -> list[Json]:
    """All of them, since none is ever unloaded."""
    loaded = {"expires_at": _NEVER, "size_vram": 0}
    return [tag | loaded | {"context_length": context} for tag, context in _tags_and_contexts(service)]


def show(service: Service, asked: str | None) -> Json:
    embeddings, names = service.embeddings, [model.name for model in service.models.listed]
    if asked and embeddings and nearest(asked, [embeddings.name]) and not nearest(asked, names):
        name, model, abilities = embeddings.name, None, ["embedding"]
        sizes = {"embedding_length": embeddings.width, "context_length": embeddings.max_tokens}
    else:
        model = service.models.resolve(asked)
        name, sizes = model.name, {"block_count": model.info.blocks, "context_length": model.context}
        abilities = ["completion", *["tools"] * model.takes_chats, *["thinking"] * model.thinking.mentioned]
    return {
        "modelfile": "",
        "parameters": f"num_ctx {sizes['context_length']}",
        "template": "",
        "details": _details(model),
        "model_info": {"general.architecture": _FAMILY, "general.basename": name}
        | {f"{_FAMILY}.{key}": size for key, size in sizes.items()},
        "capabilities": abilities,
        "modified_at": timestamp(service.models.created),
    }


def _tags_and_contexts(service: Service) -> Iterator[tuple[Json, int]]:
    def tag(name: str, size: int, digest: str, model: Model | None) -> Json:
        described = {"modified_at": timestamp(service.models.created), "details": _details(model)}
        return {"name": name, "model": name, "size": size, "digest": digest} | described

    for model in service.models.listed:
        offers, whole = (record.intent.offer for record in model.live), Blocks(0, model.info.blocks)
        size = next((offer.devices[0].footprint.weights(whole) for offer in offers if offer), 0)
        yield tag(model.name, size, model.info.manifest.digest, model), model.context
    if encoder := service.embeddings:
        yield (
            tag(encoder.name, 0, hashlib.sha256(encoder.name.encode()).hexdigest(), None),
            encoder.max_tokens,
        )


def _details(model: Model | None) -> Json:
    """None stands for the encoder."""
    is_gguf = model and any(file.endswith(".gguf") for file in model.info.manifest.files)
    levels = {holder.span.quantization for holder in holders_of(model.live if model else [])} - {"none"}
    return {
        "parent_model": "",
        "format": "gguf" if is_gguf else "safetensors",
        "family": _FAMILY,
        "families": [_FAMILY],
        "parameter_size": "",
        "quantization_level": ",".join(sorted(levels)),
    }
