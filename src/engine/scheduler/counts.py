"""What the scheduler counts, for the metrics."""

from dataclasses import dataclass


@dataclass
class SchedulerCounts:
    """Totals since the scheduler was made."""

    num_preemptions: int = 0
    num_cached_tokens: int = 0
    num_drafts: int = 0  # a draft is one request's proposals in one step
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_external_queries: int = 0  # tokens that the pool lacked at their admission, if there are connectors
    num_external_hits: int = 0  # those of them that a connector brought
    num_failed_loads: int = 0
    num_offloaded_bytes: int = 0  # to host memory
    num_reloaded_bytes: int = 0
    num_offers: int = 0  # of a prompt's KV to another engine
    num_ended_offers: int = 0
    num_expired_offers: int = 0  # those of the ended that nobody released

    def add_draft(self, proposed: list[int], num_accepted: int, stop_token_ids: frozenset[int]) -> None:
        """Count the proposals before any stop token. Only the device's drafts have not been cut there yet."""
        num_usable = 0
        for token_id in proposed:
            if token_id in stop_token_ids:
                break
            num_usable += 1
        if num_usable:
            self.num_drafts += 1
            self.num_draft_tokens += num_usable
            self.num_accepted_tokens += num_accepted
