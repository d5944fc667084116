"""What `/api/tags`, `/api/ps` and `/api/show` say of the swarm's models."""

import hashlib

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.models import match
from peerd.daemon.gateway.ollama.replies import timestamp
from peerd.daemon.gateway.service import Service
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import holders_of

_FAMILY = "peerd"  # Clients use it only to find the other keys of `model_info`.
_NEVER = "2999-01-01T00:00:00Z"


def tags(service: Service) -> list[Json]:
    model, embeddings = service.world.model, service.embeddings
    offers = (record.intent.offer for record in service.live())
    size = next((offer.devices[0].footprint.weights(Blocks(0, model.blocks)) for offer in offers if offer), 0)
    listed = [_tag(service, name, size, model.manifest.digest) for name in service.models.names]
    if embeddings:
        listed.append(_tag(service, embeddings.name, 0, hashlib.sha256(embeddings.name.encode()).hexdigest()))
    return listed


def running(service: Service) -> list[Json]:
    """All of them, since none is ever unloaded."""
    loaded = {"expires_at": _NEVER, "size_vram": 0}
    return [tag | loaded | {"context_length": _context(service, tag["name"])} for tag in tags(service)]


def show(service: Service, asked: str | None) -> Json:
    embeddings = service.embeddings
    if asked and embeddings and match(asked, [embeddings.name]) and not match(asked, service.models.names):
        name, abilities, sizes = embeddings.name, ["embedding"], {"embedding_length": embeddings.width}
    else:
        name, sizes = service.models.resolve(asked)[0], {"block_count": service.world.model.blocks}
        abilities = [
            "completion",
            *["tools"] * service.takes_chats,
            *["thinking"] * service.thinking.mentioned,
        ]
    sizes["context_length"] = _context(service, name)
    return {
        "modelfile": "",
        "parameters": f"num_ctx {sizes['context_length']}",
        "template": "",
        "details": _details(service, name),
        "model_info": {"general.architecture": _FAMILY, "general.basename": name}
        | {f"{_FAMILY}.{key}": size for key, size in sizes.items()},
        "capabilities": abilities,
        "modified_at": timestamp(service.models.created),
    }


def _tag(service: Service, name: str, size: int, digest: str) -> Json:
    described = {"modified_at": timestamp(service.models.created), "details": _details(service, name)}
    return {"name": name, "model": name, "size": size, "digest": digest} | described


def _context(service: Service, name: str) -> int:
    return service.models.context if name in service.models.names else service.embedder(name).max_tokens


def _details(service: Service, name: str) -> Json:
    generates = name in service.models.names
    is_gguf = generates and any(file.endswith(".gguf") for file in service.world.model.manifest.files)
    levels = {holder.span.quantization for holder in holders_of(service.live())} - {"none"}
    return {
        "parent_model": "",
        "format": "gguf" if is_gguf else "safetensors",
        "family": _FAMILY,
        "families": [_FAMILY],
        "parameter_size": "",
        "quantization_level": ",".join(sorted(levels)) if generates else "",
    }
