"""An agent's long conversation: what each turn takes from the cache, and the frontend's work for it."""

import json
import sys
from itertools import pairwise

import pytest
import transformers as hf

from despina import Engine
from despina.engine.chat.early_exits import with_early_exits
from tests.engine.inputs.test_prompt import new_builder
from tests.support.checkpoints import decoder_config
from tests.support.clients import FOLDER
from tests.support.harness import SMALL
from tests.support.mixer_models import DELTA_NET
from tests.support.tool_models import CALLS, build, builder_for, calling, new_tokenizer, results, tool

NUM_TURNS = 20
TOOLS = [tool(f"t{number}", path={"type": "string"}) for number in range(30)]
BLOCK_SIZE = 16
OPENING_TOKENS = 16  # before a prompt's end, where a recurrent state is saved
# This template scans the later messages for each call. That is its own work, so only ours is counted.
SCANNING = ["gptoss"]


def count_common(old, new):
    return next((index for index, token_id in enumerate(old) if new[index] != token_id), len(old))


def agent_turns(num_turns, asks_every):
    """Yield the history of each request. Items come as a client of the Responses API records them."""
    history = [{"role": "developer", "content": "You write code."}, {"role": "user", "content": "Mend it."}]
    for turn in range(1, num_turns + 1):
        yield list(history)
        history.append({"role": "assistant", "reasoning": f"Step {turn}."})
        if turn % asks_every == 0:
            history += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
            continue
        ids = [f"call_{turn}_{number}" for number in range(1 + turn % 2)]
        for call_id in ids:
            arguments = '{"path": "cut o' if turn == 3 else json.dumps({"path": call_id})
            call = {"id": call_id, "function": {"name": f"t{turn % 30}", "arguments": arguments}}
            history.append({"role": "assistant", "tool_calls": [call]})
        history += [
            {"role": "tool", "tool_call_id": call_id, "content": "A line."} for call_id in reversed(ids)
        ]


@pytest.mark.parametrize(
    ("template", "is_recurrent", "keeps_turns"),
    [
        ("qwen2_5", False, True),
        ("qwen3_coder", True, True),
        ("qwen3", False, False),
        ("qwen3_5_think", True, False),
    ],
)
def test_each_turn_takes_its_old_tokens_from_the_cache(tmp_path, template, is_recurrent, keeps_turns):
    """Qwen3's templates drop the reasoning since the last question, once the user asks another."""
    tokenizer = new_tokenizer(template)
    config_class, options = (hf.Qwen3_5TextConfig, DELTA_NET) if is_recurrent else (hf.LlamaConfig, {})
    config = decoder_config(config_class, tokenizer, **options, max_position_embeddings=16384)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    builder, chats = new_builder(tmp_path), list(agent_turns(NUM_TURNS, asks_every=4))
    prompts = [build(builder, chat, tools=TOOLS).prompt.token_ids for chat in chats]
    with Engine(tmp_path, block_size=BLOCK_SIZE, **SMALL | {"num_gpu_blocks_override": 4096}) as engine:
        cached = [
            engine.generate(
                messages=chat, tools=TOOLS, prompt_cache_key="task", max_tokens=1
            ).num_cached_tokens
            for chat in chats
        ]
    unchanged = [count_common(*pair) for pair in pairwise(prompts)]
    assert (unchanged == [len(old) for old in prompts[:-1]]) == keeps_turns
    for old, num_unchanged, num_cached in zip(prompts[:-1], unchanged, cached[1:], strict=True):
        assert num_cached > 0.9 * len(old)
        assert num_cached > num_unchanged - BLOCK_SIZE - OPENING_TOKENS * is_recurrent


@pytest.mark.parametrize(
    "template", ["qwen3", "llama3_1", "mistral_medium_3_5", "smollm2", "gemma4", *SCANNING]
)
def test_the_work_for_a_turn_grows_no_faster_than_the_history(tiny, tmp_path, template):
    builder = builder_for(new_tokenizer(template), tiny("llama"), tmp_path)

    def count_lines(num_turns):
        *_, chat = agent_turns(num_turns, asks_every=4)
        count, before = 0, sys.gettrace()

        def trace(frame, *_):
            nonlocal count
            count += template not in SCANNING or frame.f_globals.get("__package__") == "despina.engine.chat"
            return trace

        sys.settrace(trace)
        try:
            build(builder, chat, 10**6, tools=TOOLS)
        finally:
            sys.settrace(before)
        return count

    _, short, middle, long = map(count_lines, (21, 21, 61, 101))  # the first compiles the template
    assert 0 < long - middle <= 1.02 * (middle - short)


def test_early_exits_leave_every_templates_text_as_it_is():
    tokenizer, changed = new_tokenizer("gemma4"), set()
    turns = [{"role": "user", "content": "Go."}, calling(CALLS, as_text=False), *results(CALLS)]
    chat = [*turns, *turns[1:], *[{"role": "assistant", "content": "Done."}] * 2, *turns]
    for path in (FOLDER / "trl/chat_templates").glob("*.jinja"):
        template = path.read_text()
        if (quick := with_early_exits(template)) != template:
            changed.add(path.stem)
            old, new = (
                tokenizer.apply_chat_template(chat, chat_template=text, tokenize=False)
                for text in (template, quick)
            )
            assert new == old, path.name
    assert {"gemma4", "gemma4_v10", "diffusion_gemma"} <= changed


@pytest.mark.parametrize(
    "body",
    [
        "{%- if not ns.found -%}a{%- else -%}b{%- endif -%}",
        "{%- if not ns.found -%}a{%- endif -%}b",
        "{%- if ns.found -%}a{%- endif -%}",
        "{%- if not m.hidden -%}a{%- endif -%}",
        "{%- if not loop.first -%}a{%- endif -%}",
    ],
)
def test_a_loop_that_has_more_to_do_gets_no_exit(body):
    template = f"{{%- for m in messages -%}}{body}{{%- endfor -%}}"
    assert with_early_exits(template) == template
