"""Published chat templates on small tokenizers that have their markers as tokens, and some tools."""

import json
import shutil
import string

from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.outputs.joining import join_outputs
from despina.engine.outputs.writer import OutputWriter
from despina.engine.request import NewToken
from tests.engine.inputs.test_prompt import new_builder
from tests.support.clients import published_template
from tests.support.tokenizers import byte_level

QWEN = "<|im_end|> <|im_start|>", "<tool_call> </tool_call> <think> </think> <tool_response> </tool_response>"
GLM = (
    "<|observation|> <|user|> <|assistant|> <|system|>",
    QWEN[1] + " <arg_key> </arg_key> <arg_value> </arg_value>",
)
GEMMA = (
    '<|tool_response> <turn|> <|turn> <|tool_call> <tool_call|> <tool_response|> <|"|> <|channel> <channel|>'
)
# The special tokens, of which the first ends a turn with calls, and the added tokens that are not special.
TOKENS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "nemotron_3_nano"], QWEN),
    **dict.fromkeys(["glm4moe", "glm4_7"], GLM),
    "llama3_1": ("<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", ""),
    "gemma4": (GEMMA, ""),
    "gptoss": ("<|call|> <|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>", ""),
    "mistral_medium_3_5": (
        "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK] [TOOL_RESULTS] [/TOOL_RESULTS]",
        "",
    ),
    "smollm2": (QWEN[0], ""),
    "lfm2_2_5": ("<|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|>", "<think> </think>"),
}


def tool(name, required=(), definitions=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    schema |= {"$defs": definitions} if definitions else {}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}", "parameters": schema},
    }


def strict_tool(name, **properties):
    return {"type": "function", "function": tool(name, **properties)["function"] | {"strict": True}}


def typed(kind, **keys):
    return {"type": kind, "description": "A value", **keys}


POINT = typed("object", properties={"x": typed("number"), "y-axis": typed("integer")}, required=["x"])
TOOLS = [
    tool(
        "get_weather",
        ["city"],
        city=typed("string"),
        days=typed("integer"),
        unit=typed("string", enum=["C", "F"]),
    ),
    tool(
        "get",
        ["at"],
        {"Point": POINT},
        at={"$ref": "#/$defs/Point"},
        code=typed("string", pattern="^[0-9]+$", maxLength=4),
        exact=typed("boolean"),
        note={"anyOf": [typed("string", maxLength=3), typed("null")]},
        tags=typed("array", items=typed("string"), maxItems=2),
    ),
    tool("wake-up"),
]
CALLS = [
    ("get_weather", {"city": ' São "Paulo"\n{x}: ', "days": 3}),
    ("get", {"at": {"x": 1.5, "y-axis": -2}, "code": "007", "exact": True, "tags": ["a", "b, c:"]}),
    ("wake-up", {}),
]


def new_tokenizer(name):
    specials, added = (words.split() for words in TOKENS[name])
    tokenizer = byte_level(specials[1:], eos=specials[0], adds_bos=False)
    tokenizer.add_tokens(added)
    tokenizer.chat_template = published_template(name)
    return tokenizer


def builder_for(tokenizer, llama_folder, folder, **settings):
    shutil.copy(llama_folder / "config.json", folder)
    tokenizer.save_pretrained(folder)
    return new_builder(folder, hf_overrides={"vocab_size": 400}, **settings)


def calling(calls, as_text=True, **message):
    """An assistant's turn, with its arguments as OpenAI's clients send them or as transformers takes them."""
    written = [
        {
            "id": letter * 9,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values) if as_text else values},
        }
        for letter, (name, values) in zip(string.ascii_letters, calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written, **message}


def results(calls, content="18 degrees"):
    return [
        {"role": "tool", "tool_call_id": letter * 9, "name": name, "content": content}
        for letter, (name, _) in zip(string.ascii_letters, calls, strict=False)
    ]


def build(builder, messages, context_length=20_000, **parameters):
    raw = RawInput("", messages=json.dumps(messages).encode())
    (child,) = builder.build(raw, parse_sampling_params(parameters), context_length)
    return child


def stream_reply(builder, child, token_ids, run_length=None, reason="stop", **parameters):
    """Pass `token_ids` to an output writer, all at once or in runs. The last ends for `reason`."""
    writer = OutputWriter(builder.tokenizer, parse_sampling_params(parameters))
    writer.parse_as(child.reply)
    tokens = [
        NewToken(0, id_, None, reason if at == len(token_ids) else None)
        for at, id_ in enumerate(token_ids, 1)
    ]
    deltas = []
    while tokens and not (deltas and deltas[-1].finish_reason):
        count = run_length() if run_length else len(tokens)
        deltas.append(writer.add(tokens[:count], child.prompt.token_ids, True))
        del tokens[:count]

    # The deltas of calls add up to the calls, and only a call's first has its id and its name.
    output, streamed = join_outputs(deltas), []
    for piece in output.tool_call_deltas:
        if piece.id:
            streamed.append([piece.id, piece.name, "", piece.is_custom])
        assert piece.position == len(streamed) - 1 and bool(piece.name) == bool(piece.id)
        streamed[-1][2] += piece.arguments
    assert streamed == list(map(list, output.tool_calls))
    return deltas


def read_reply(builder, child, token_ids, rng=None, reason="stop", **parameters):
    """Return the parts of a reply, which comes in random runs with an `rng`."""
    run_length = rng and (lambda: rng.choice([1, 1, 2, 3, 9]))
    output = join_outputs(stream_reply(builder, child, token_ids, run_length, reason, **parameters))
    calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
    return output.reasoning, output.text, calls, output.finish_reason
