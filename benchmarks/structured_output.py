"""What an ordinary JSON schema costs: the time to the first token and the rate, beside free text.

Run it from the repository's root: python -m benchmarks.structured_output
"""

import statistics
import time

from despina import Engine

MODEL, ROUNDS, NUM_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 32


def schema(number):
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    people = {"type": "array", "items": person | {"required": ["name", "age"]}, "minItems": 20}
    return {"title": str(number), "type": "object", "properties": {"people": people}, "required": ["people"]}


def measure(engine, wanted):
    start = time.perf_counter()
    stream = engine.stream("List some people as JSON:", max_tokens=NUM_TOKENS, structured_outputs=wanted)
    next(stream)
    first = time.perf_counter()
    count = len(stream.result().token_ids)
    return 1000 * (first - start), count / (time.perf_counter() - first)


def main():
    with Engine(MODEL, own_process=True, max_model_len=1024) as engine:
        rows = {"free text": [], "a new schema": [], "the same schema": []}
        for number in range(ROUNDS + 1):
            for name, wanted in zip(rows, [None, *[{"json": schema(number)}] * 2], strict=True):
                rows[name].append(measure(engine, wanted))
    for name, samples in rows.items():
        first, rate = map(statistics.median, zip(*samples[1:], strict=True))
        print(f"{name:16} first token {first:5.1f} ms, {rate:5.1f} tokens/s")


if __name__ == "__main__":
    main()
