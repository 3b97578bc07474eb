"""Chats of several turns through a fleet's front end, each about a passage of Python's manual."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics

MODEL = "smollm2"
WORKER_FLAGS = (f"--served-model-name={MODEL}", "--quantization=int8")
# docs/scaling.md says why the router needs this weight.
CHAT_ROUTING = ("--router-mode=kv", "--router-prefill-load-scale=10", "--migration-limit=2")
WORDS = [word for topic in sorted(topics) for word in topics[topic].split() if word.rstrip(".,").isalpha()]


@dataclass
class Answer:
    text: str = ""
    worker_id: int | None = None  # of the worker that began it
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    expected_hit_rate: float | None = None  # the share of the prompt that the router took to be cached


def ask(front_end, messages, num_tokens, worker=None, on_text=None, salt=None):
    """Stream a greedy answer, from `worker` if one is named. `on_text` sees the answer as it grows."""
    extensions = {"extra_fields": ["worker_id", "timing"]}
    if salt:
        extensions["cache_salt"] = salt
    if worker:
        extensions["backend_instance_id"] = worker.id
    answer = Answer()
    start = time.monotonic()
    chunks = front_end.stream(
        "/v1/chat/completions",
        model=MODEL,
        messages=messages,
        max_tokens=num_tokens,
        ignore_eos=True,
        temperature=0,
        stream_options={"include_usage": True},
        nvext=extensions,
    )
    for chunk in chunks:
        _add_chunk(answer, chunk)
        if answer.text and answer.first_token_seconds is None:
            answer.first_token_seconds = time.monotonic() - start
        if on_text and answer.text:
            on_text(answer)
    assert answer.completion_tokens == num_tokens, answer
    return answer


def _add_chunk(answer, chunk):
    for choice in chunk["choices"]:
        answer.text += choice["delta"].get("content") or ""
    extensions = chunk.get("nvext", {})
    if "worker_id" in extensions:
        answer.worker_id = extensions["worker_id"]["decode_worker_id"]
    if "timing" in extensions:
        answer.expected_hit_rate = extensions["timing"].get("kv_hit_rate")
    if usage := chunk.get("usage"):
        answer.prompt_tokens = usage["prompt_tokens"]
        answer.completion_tokens = usage["completion_tokens"]
        answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def passage(rng, num_words):
    start = rng.randrange(len(WORDS) - num_words)
    return " ".join(WORDS[start : start + num_words])


def wait_until_routed(fleet, worker):
    """Wait until the router sends to `worker`, and knows what it has cached."""
    messages = [{"role": "system", "content": f"{worker.id} {passage(random.Random(0), 30)}"}]
    messages.append({"role": "user", "content": "Go on."})
    pinned = {"backend_instance_id": worker.id}
    body = {"model": MODEL, "messages": messages, "max_tokens": 1, "nvext": pinned}
    fleet.wait_for(lambda: fleet.front_end.http.post("/v1/chat/completions", json=body).is_success)
    fleet.wait_for(lambda: ask(fleet.front_end, messages, 1, worker).expected_hit_rate)


@dataclass(frozen=True)
class Conversations:
    """Each starts with a passage of its own. `num_clients` requests are open at a time."""

    passage_words: int
    question_words: int
    answer_tokens: int
    num_clients: int
    count: int = 16
    num_turns: int = 6

    def hold(self, front_end, label, worker=None):
        """Return each turn's answers. Runs differ only in `label`, which keeps their caches apart."""
        rng = random.Random(0)
        histories = [
            [{"role": "system", "content": f"{label} {number}: {passage(rng, self.passage_words)}"}]
            for number in range(self.count)
        ]

        def take_turn(messages):
            answer = ask(front_end, messages, self.answer_tokens, worker)
            messages.append({"role": "assistant", "content": answer.text})
            return answer

        turns = []
        with ThreadPoolExecutor(self.num_clients) as clients:
            for _ in range(self.num_turns):
                # In a fixed order, round-robin would happen to keep each conversation on one worker.
                rng.shuffle(histories)
                for messages in histories:
                    question = f"Explain this: {passage(rng, self.question_words)}"
                    messages.append({"role": "user", "content": question})
                turns.append(list(clients.map(take_turn, histories)))
        return turns
