"""Chat templates of our own writing, for the formats of calls that trl has no template of.

Each has the markers and the layout of calls that its family publishes, inside the turns of ChatML.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)
import re

from tests.support.tokenizers import byte_level

DSML = "｜DSML｜"
# The tokens that end an assistant's turn.
END = re.compile(
    r"<\|(?:im_end|eot_id|eot|call|observation|end_of_msg|content_model_end_sampling|tool_response)\|?>"
    r"|<｜end▁of▁sentence｜>|</s>|</assistant>|\[e~\[|<turn\|>"
)
_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\](?!\])|\]~b\]')
_ADDED = re.compile(r"</?(?:(?:seed:|minimax:)?(?:think|tool_call)|arg_key|arg_value|function_calls)>")

_FRAME = """
{%- if tools and LISTS %}<|im_start|>system\nLEAD{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ "\\n" + m.content }}
{%- if m.tool_calls %}BEGIN{% for call in m.tool_calls %}{% set f = call.function %}EACH
{%- if not loop.last %}BETWEEN{% endif %}{% endfor %}FINISH{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}PROMPT{% endif %}"""
_NEWLINE = '{{ "\\n" }}'
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"


def chatml(begin="", each="", between="", finish="", lead="", prompt="", lists=True, note=""):
    """A template that writes `each` for a call `f`. `note` is a text that is only in its source."""
    parts = {"BEGIN": begin, "EACH": each, "BETWEEN": between, "FINISH": finish, "LEAD": lead}
    parts |= {"PROMPT": prompt, "LISTS": str(lists)}
    text = re.sub("|".join(parts), lambda name: parts[name[0]].replace("\n", _NEWLINE), _FRAME)
    return f"{{# {note} #}}{text}"


def _arguments(each):
    return f"{{% for k, v in f.arguments.items() %}}{each}{{% endfor %}}"


def _dsml(block):
    value = _arguments(
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        f"{_VALUE}</｜DSML｜parameter>\n"
    )
    call = f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{value}</｜DSML｜invoke>\n'
    prompt = "{{ '<think>' if thinking else '</think>' }}"
    return chatml(f"\n\n<｜DSML｜{block}>\n", call, "", f"</｜DSML｜{block}>", prompt=prompt)


_K3_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number "
    "else 'object' if v is mapping else 'null' if v is none else 'array' }}"
)
_K3_VALUES = _arguments(
    f'<|open|>argument key="{{{{ k }}}}" type="{_K3_TYPE}"<|sep|>{_VALUE}<|close|>argument<|sep|>'
)
OWN_TEMPLATES = {
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": chatml(
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>{{{{ call.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        finish="<|tool_calls_section_end|>",
    ),
    "kimi_k3": chatml(
        "<|open|>think<|sep|><|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
        "<|open|>tools<|sep|>",
        '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
        + _K3_VALUES
        + "<|close|>call<|sep|>",
        finish="<|close|>tools<|sep|><|close|>message<|sep|>",
        prompt="<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>",
    ),
    "minimax": chatml(
        "\n<minimax:tool_call>\n",
        '<invoke name="{{ f.name }}">\n'
        + _arguments(f'<parameter name="{{{{ k }}}}">{_VALUE}</parameter>\n')
        + "</invoke>\n",
        finish="</minimax:tool_call>",
        prompt="<think>\n",
        note="</think>",
    ),
    "minicpm": chatml(
        each='<function name="{{ f.name }}">'
        + _arguments(
            '<param name="{{ k }}">{% if v is string and "\\n" in v %}<![CDATA[{{ v }}]]>'
            f"{{% else %}}{_VALUE}{{% endif %}}</param>"
        )
        + "</function>",
        between="\n",
    ),
    "seed_oss": chatml(
        each="<seed:tool_call>\n<function={{ f.name }}>\n"
        + _arguments(f"<parameter={{{{ k }}}}>{_VALUE}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        between="\n",
        note="<seed:think></seed:think>",
    ),
    "command": chatml(
        "<|START_THINKING|><|END_THINKING|><|START_ACTION|>[\n",
        '    {"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", '
        f'"parameters": {_JSON}}}',
        ",\n",
        "\n]<|END_ACTION|>",
        note="<|START_RESPONSE|><|END_RESPONSE|>",
    ),
    "nemotron": chatml(
        "<TOOLCALL>[", f'{{"name": "{{{{ f.name }}}}", "arguments": {_JSON}}}', ", ", "]</TOOLCALL>"
    ),
    "llama4": chatml(
        "[",
        "{{ f.name }}(" + _arguments("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")",
        ", ",
        "]",
        note="<|python_start|>",
    )
    .replace('"\\n" + m.content', '"<|header_end|>" + m.content')
    .replace('assistant\\n"', 'assistant<|header_end|>"'),
    "llama4_json": chatml(
        "<|python_start|><|python_end|>", f'{{"name": "{{{{ f.name }}}}", "parameters": {_JSON}}}'
    ),
    # These two write no call.
    "granite": chatml(lead="available_tools", note="<|tool_call|> <think></think> <response></response>"),
    "smollm3": chatml(lead="xml_tools in <tool_call></tool_call>"),
}


def tokenizer_for(template):
    """A small tokenizer that has the markers of `template` as tokens. Any that ends a turn is special."""
    ends = END.findall(template) or ["</s>"]
    markers = template + " <|tool_call_start|> <|tool_call_end|>" * ("List of tools" in template)
    if "DSML" in template:
        markers += " ｜DSML｜"
    specials = sorted({*ends, *_SPECIAL.findall(markers)})
    tokenizer = byte_level(specials, adds_bos=False)
    tokenizer.add_tokens(sorted(set(_ADDED.findall(template))))
    tokenizer.chat_template = template
    return tokenizer
