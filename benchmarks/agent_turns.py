"""The frontend's time for one turn of an agent's conversation with 30 tools, as the history grows.

It covers reading the parameters and the messages, the chat template, tokenising and the plan of the reply.
Times are the least CPU time of several runs. No weights are loaded.
"""

import argparse
import json
import time

from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.models.registry import load_family

NUM_TOOLS = 30
NUM_RUNS = 5
CONTEXT_LENGTH = 1 << 20
RESULT = "def add(first, second):\n    return first + second\n\n" * 30


def tool(number):
    argument = {"type": "string", "description": "The path of a file, from the root of the repository"}
    parameters = {"type": "object", "properties": dict.fromkeys(["path", "other", "third"], argument)}
    description = "Reads a file, and returns its lines. " * 5
    function = {"name": f"tool_{number}", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def history(num_turns):
    messages = [{"role": "system", "content": "You write code."}, {"role": "user", "content": "Mend it."}]
    for turn in range(num_turns):
        function = {"name": f"tool_{turn % NUM_TOOLS}", "arguments": json.dumps({"path": f"src/{turn}.py"})}
        messages.append({"role": "assistant", "reasoning": "I should read the next file."})
        messages.append({"role": "assistant", "tool_calls": [{"id": f"call_{turn}", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": f"call_{turn}", "content": RESULT})
    return json.dumps(messages).encode()


def measure(builder, messages):
    """Return the prompt's tokens, and the seconds that it takes to build."""
    tools = [tool(number) for number in range(NUM_TOOLS)]
    times = []
    for _ in range(NUM_RUNS):
        start = time.process_time()
        params = parse_sampling_params({"tools": tools, "prompt_cache_key": "task"})
        (child,) = builder.build(RawInput("", messages=messages), params, CONTEXT_LENGTH)
        times.append(time.process_time() - start)
    return len(child.prompt.token_ids), min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chat-template", nargs="+", default=[None], help="files to use in place of its own")
    parser.add_argument("--turns", nargs="+", type=int, default=[1, 5, 10, 20, 80, 320])
    arguments = parser.parse_args()
    print("| Template | Turns | Tokens | ms | µs a token |\n|---|---|---|---|---|")
    for template in arguments.chat_template:
        settings = parse_settings({"model": arguments.model, "chat_template": template})
        builder = prompt_builder(load_family(Checkpoint.open(settings)), settings)
        name = (template or "its own").rpartition("/")[2]
        for num_turns in arguments.turns:
            num_tokens, seconds = measure(builder, history(num_turns))
            times = f"{seconds * 1e3:.1f} | {seconds * 1e6 / num_tokens:.2f}"
            print(f"| {name} | {num_turns} | {num_tokens} | {times} |")


if __name__ == "__main__":
    main()
