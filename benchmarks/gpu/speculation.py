"""Time a step of Llama 3.1 8B that checks five tokens, against a plain decode step."""

from pathlib import Path

from benchmarks.gpu.limits import decode_seconds, load_core
from benchmarks.gpu.report import Report
from despina.engine.scheduler.sequence import Sequence
from despina.engine.spec_decode.proposer import Proposal, Proposer
from despina.engine.spec_decode.speculator import Speculator
from despina.engine.spec_decode.step_cost import StepCost


class _Guesses(Proposer):
    """Proposes at every step. Each guess is of a new kind, so that its rejections teach nothing."""

    def propose(self, sequence: Sequence, limit: int) -> Proposal:
        return Proposal(list(range(1, 1 + limit)), str(len(sequence.token_ids)), 1.0)


def run(report: Report, scratch: Path) -> None:
    config = {"method": "ngram", "num_speculative_tokens": 5}
    core = load_core("llama", scratch, report.is_tiny, num_blocks=2048, speculative_config=config)
    vocab_size, counts = core.runner.model.decoder.spec.vocab_size, core.scheduler.counts
    guessing = Speculator(5, StepCost({1: 1, 8: 1}, 8), [_Guesses()], None, vocab_size)
    num_tokens, lengths = (16, (32, 64)) if report.is_tiny else (128, (32, 8192))
    for length in lengths:
        with report.attempt(name := f"Checking five tokens after {length}"):
            core.speculator = None
            plain = decode_seconds(core, [length], num_tokens)
            core.speculator, before = guessing, counts.num_draft_tokens
            checking = decode_seconds(core, [length], num_tokens)
            if counts.num_draft_tokens - before < 2 * num_tokens:
                raise ValueError("most steps checked no proposals")
            report.figure(name, checking / plain, "x a decode step", at_most=1.15)
