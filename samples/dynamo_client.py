"""Starts a chat on each worker of a Dynamo fleet, and checks that the router sends its next turn there."""

import argparse
import sys
import time
from contextlib import suppress

import httpx

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
LOAD_SECONDS = 600


def ask(client, model, messages, worker=None):
    """Return Dynamo's reply. Unless `worker` is given, the router chooses one."""
    extensions = {"extra_fields": ["worker_id", "timing"], "backend_instance_id": worker}
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 16, "nvext": extensions}
    return client.post("/v1/chat/completions", json=body).raise_for_status().json()


def is_routed(client, model, worker):
    """Whether `worker` answers, and the router has heard what it caches."""
    messages = [{"role": "system", "content": f"You are the worker {worker}."}]
    messages.append({"role": "user", "content": "Are you ready?"})
    return bool(ask(client, model, messages, worker)["nvext"]["timing"].get("kv_hit_rate"))


def wait_for_workers(client, model, count):
    """Return the ids of the workers, once `count` of them are ready."""
    deadline = time.monotonic() + LOAD_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            instances = client.get("/health").raise_for_status().json()["instances"]
            workers = [item["instance_id"] for item in instances if item["endpoint"] == "generate"]
            if len(workers) >= count and all(is_routed(client, model, worker) for worker in workers):
                return workers
        time.sleep(0.5)
    sys.exit("The workers did not start.")


def take_turn(client, model, messages, country, worker=None):
    """Ask for a capital, and check the answer. Return the worker, and the tokens that it reused."""
    question = f"What is the capital of {country}?"
    messages.append({"role": "user", "content": question})
    reply = ask(client, model, messages, worker)
    answer = reply["choices"][0]["message"]["content"]
    messages.append({"role": "assistant", "content": answer})
    worker = reply["nvext"]["worker_id"]["decode_worker_id"]
    num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"> {question}\n{answer} (worker {worker:x}, {num_cached} tokens from its cache)")
    if CAPITALS[country] not in answer:
        sys.exit(f"The answer should be {CAPITALS[country]}.")
    return worker, num_cached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", required=True)
    parser.add_argument("--workers", type=int, default=2, help="how many to wait for")
    arguments = parser.parse_args()
    first_country, *other_countries = CAPITALS
    with httpx.Client(base_url=arguments.url, timeout=LOAD_SECONDS, trust_env=False) as client:
        workers = wait_for_workers(client, arguments.model, arguments.workers)
        for number, worker in enumerate(workers, start=1):
            messages = [{"role": "system", "content": f"Quiz {number}. Answer in one sentence."}]
            take_turn(client, arguments.model, messages, first_country, worker)
            for country in other_countries:
                chosen_worker, num_cached = take_turn(client, arguments.model, messages, country)
                if chosen_worker != worker or not num_cached:
                    sys.exit("This turn did not find its chat's cache.")
    print("Every answer is right, and every later turn went to its chat's cache.")


if __name__ == "__main__":
    main()
