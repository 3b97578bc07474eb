"""The first token's time on two Dynamo workers, with KV routing and with round-robin.

Sixteen conversations have six turns each, about a passage of their own. Both routers get the same ones,
on the same workers, and each worker has half of the CPU's cores. No GPU is used.

Run it from the repository's root: python -m benchmarks.routing
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
from collections import Counter

from tests.support.conversations import CHAT_ROUTING, MODEL, WORKER_FLAGS, Conversations, wait_until_routed
from tests.support.fleet import WORKER, Fleet, download
from tests.support.real_models import SMOLLM2

CHATS = Conversations(passage_words=900, question_words=20, answer_tokens=48, num_clients=2)
SMOKE_CHATS = Conversations(
    passage_words=40, question_words=5, answer_tokens=2, num_clients=2, count=3, num_turns=2
)


def start_workers(fleet, model):
    cores = sorted(os.sched_getaffinity(0))
    middle = max(1, len(cores) // 2)
    workers = []
    for own_cores in (cores[:middle], cores[-middle:]):
        command = ("taskset", "--cpu-list", ",".join(map(str, own_cores)), *WORKER)
        workers.append(fleet.start_worker(model, *WORKER_FLAGS, command=command))
    fleet.wait_until_ready(*workers)
    for worker in workers:
        wait_until_routed(fleet, worker)


def figures(turns):
    """Return the times in milliseconds, by name."""
    first_turns = [answer.first_token_seconds * 1e3 for answer in turns[0]]
    later_turns = [answer.first_token_seconds * 1e3 for answers in turns[1:] for answer in answers]
    return {
        "All turns, mean": statistics.mean(first_turns + later_turns),
        "First turns, mean": statistics.mean(first_turns),
        "Later turns, mean": statistics.mean(later_turns),
        "Later turns, median": statistics.median(later_turns),
        "Later turns, 90th percentile": statistics.quantiles(later_turns, n=10, method="inclusive")[-1],
    }


def describe(name, turns):
    answers = [answer for answers in turns for answer in answers]
    num_cached = sum(answer.cached_tokens for answer in answers)
    num_tokens = sum(answer.prompt_tokens for answer in answers)
    shares = sorted(Counter(answer.worker_id for answer in answers).values())
    print(f"{name}: {num_cached:,} of {num_tokens:,} prompt tokens were cached. Requests by worker: {shares}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="its name on the hub")
    parser.add_argument("--clients", type=int, default=CHATS.num_clients, help="requests open at a time")
    parser.add_argument("--smoke", action="store_true", help="a few short turns, whose times mean nothing")
    arguments = parser.parse_args()
    chats = dataclasses.replace(SMOKE_CHATS if arguments.smoke else CHATS, num_clients=arguments.clients)
    download(arguments.model)
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, CHAT_ROUTING) as fleet:
        round_robin = fleet.add_front_end("--router-mode=round-robin")
        start_workers(fleet, arguments.model)
        fleet.wait_for(lambda: MODEL in round_robin.models())
        # Neither run should pay for a front end's first request, or for a worker's first long prompt.
        warm_up = dataclasses.replace(chats, count=2, num_turns=1)
        warm_up.hold(round_robin, "C")
        warm_up.hold(fleet.front_end, "D")
        routed = chats.hold(fleet.front_end, "A")
        in_rotation = chats.hold(round_robin, "B")

    print("| First token, ms | KV routing | Round-robin | Ratio |\n|---|---|---|---|")
    baselines = figures(in_rotation)
    for name, time in figures(routed).items():
        print(f"| {name} | {time:.0f} | {baselines[name]:.0f} | {time / baselines[name]:.2f} |")
    print()
    describe("KV routing", routed)
    describe("Round-robin", in_rotation)


if __name__ == "__main__":
    main()
