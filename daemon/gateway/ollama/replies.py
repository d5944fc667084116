"""The replies of `/api/chat` and `/api/generate`: one object, or a line for each piece."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, arguments_of
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.framing import JsonLines
from peerd.daemon.gateway.logprobs import encode_logprobs
from peerd.daemon.gateway.ollama.requests import Fields, GenerateRequest
from peerd.protocol.requests.chat import ChatMessage, Content, Part, Reasoning
from peerd.protocol.requests.events import Token
from peerd.protocol.text.replies import message_of

_NOTHING = ChatMessage("assistant", "")


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Reply:
    framing = JsonLines()

    def __init__(self, request: Fields, model: str) -> None:
        self._request, self._model = request, model
        self._asked_at = self._first_at = time.monotonic_ns()

    def loaded(self) -> Json:
        """A request with no prompt only loads the model, which here has happened."""
        return self._piece(_NOTHING) | {"done": True, "done_reason": "load"}

    def opened(self, choices: Sequence[Choice]) -> list[Json]:
        return []

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterator[Json]:
        if len(choice.ids) == 1:
            self._first_at = time.monotonic_ns()
        said = message_of(part for part in parts if isinstance(part, Content | Reasoning))
        if said.content or (said.reasoning and self._request.think is not False) or scored:
            yield self._piece(said, scored)

    def finished(self, choice: Choice) -> Iterator[Json]:
        """Its calls' arguments are objects, so they come whole."""
        if calls := message_of(choice.parts).tool_calls:
            yield self._piece(ChatMessage("assistant", "", tool_calls=calls))

    def closed(self, choices: Sequence[Choice]) -> list[Json]:
        return [self._piece(_NOTHING) | self._ending(choices[0])]

    def failed(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self, choices: Sequence[Choice]) -> Json:
        [choice] = choices
        return self._piece(message_of(choice.parts), choice.scored) | self._ending(choice)

    def _piece(self, said: ChatMessage, scored: Sequence[Token] = ()) -> Json:
        piece: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if scored:
            piece["logprobs"] = encode_logprobs(scored)
        thought = {"thinking": said.reasoning} if said.reasoning and self._request.think is not False else {}
        if isinstance(self._request, GenerateRequest):
            return piece | {"response": said.content} | thought
        message: Json = {"role": "assistant", "content": said.content} | thought
        if said.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {
                        "index": index,
                        "name": call.name,
                        "arguments": arguments_of(call.arguments),
                    },
                }
                for index, call in enumerate(said.tool_calls)
            ]
        return piece | {"message": message}

    def _ending(self, choice: Choice) -> Json:
        assert choice.done is not None
        now, request = time.monotonic_ns(), self._request
        ending: Json = {
            "done": True,
            "done_reason": choice.done.finish_reason,
            "total_duration": now - self._asked_at,
            "load_duration": 0,
            "prompt_eval_count": choice.done.prompt_tokens,
            "prompt_eval_duration": self._first_at - self._asked_at,
            "eval_count": choice.done.completion_tokens,
            "eval_duration": now - self._first_at,
        }
        if isinstance(request, GenerateRequest) and not request.raw:
            ending["context"] = [*request.context, *choice.prompt, *choice.ids]
        return ending
