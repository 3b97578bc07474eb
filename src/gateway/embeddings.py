"""/v1/embeddings."""

import base64
import struct
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from despina.gateway import limits
from despina.gateway.calls import CallGroup
from despina.gateway.deltas import Usage
from despina.gateway.errors import ApiError
from despina.gateway.fields import Fields
from despina.gateway.lacking import Lacking

_NO_CHAT = "send the token ids that /tokenize gives for the messages"
# vLLM's own fields for embeddings.
_LACKING = {
    "add_generation_prompt": Lacking([False], _NO_CHAT),
    "chat_template_kwargs": Lacking([{}], _NO_CHAT),
    "continue_final_message": Lacking([False], _NO_CHAT),
    "embed_dtype": Lacking(["float32"], "convert the vectors yourself"),
    "endianness": Lacking(["native", "little"], "convert the vectors yourself"),
    "messages": Lacking([], _NO_CHAT),
    "mm_processor_kwargs": Lacking([{}], "only text is embedded"),
    "padding": Lacking(["do_not_pad"], "send padded token ids"),
    "use_activation": Lacking([True], "vectors are always normalised"),
}


def _as_base64(vector_json: str) -> str:
    vector = msgspec.json.decode(vector_json)
    floats = struct.pack(f"<{len(vector)}f", *vector)
    return base64.b64encode(floats).decode()


async def _request_bodies(fields: Fields) -> list[bytes]:
    """Write each input as soon as it is read, since token ids take far less room as JSON."""
    dimensions = fields.take("dimensions", Annotated[int, Meta(ge=1)], None)
    pooling = {"dimensions": dimensions}
    bodies = []
    async for given in fields.take_prompts("input"):
        if isinstance(given, str):
            fields.refuse("add_special_tokens", [True], "send the token ids that /tokenize gives")
        bodies.append(msgspec.json.encode({"input": given, "pooling_params": pooling}))
    if not bodies:
        raise ApiError(400, "an empty `input` has nothing to embed", "input")
    fields.drop("add_special_tokens")  # vLLM adds none to token ids either
    return bodies


async def embed(fields: Fields, calls: CallGroup) -> dict[str, Any]:
    """Answer with a vector for each `input`, in their order."""
    fields.refuse_each(_LACKING)
    bodies = await _request_bodies(fields)
    encoding = fields.take("encoding_format", Literal["float", "base64"], "float")
    lora_name = fields.take("lora_name", str, None)
    parameters = msgspec.json.encode({"lora_name": lora_name, **fields.take_sharing()})
    limits.SHARED_PARAMETER_BYTES.check(len(parameters))
    fields.refuse_the_rest()

    requests = [{"embedding_request": body, "sampling_parameters": parameters} for body in bodies]
    vectors = {}
    usage = Usage()
    size = limits.Budget(limits.REPLY_BYTES)
    async for delta in calls.infer(fields.model, requests):
        usage.add(delta)
        vector = _as_base64(delta.text) if encoding == "base64" else msgspec.Raw(delta.text)
        size.spend(len(vector))
        vectors[delta.prompt_index] = vector

    data = []
    for index in sorted(vectors):
        data.append({"object": "embedding", "index": index, "embedding": vectors[index]})
    return {
        "id": f"embd-{calls.exchange.request_id}",
        "object": "list",
        "model": fields.model_name,
        "data": data,
        "usage": usage.as_json("prompt_tokens"),
    }
