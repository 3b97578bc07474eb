"""The scheduler's half of the connector between engines. It offers prompts' blocks, and takes up offers."""

import logging
from functools import partial

from despina.engine.disaggregation.lease_words import NUM_WORDS
from despina.engine.kv_cache.copy_jobs import CopyJob, HoldLease, ReadFromPeer, ReleaseLease
from despina.engine.kv_offer import KVOffer, Peer
from despina.engine.scheduler.connector import OnEnd, SchedulerConnector
from despina.engine.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)


class PeerConnector(SchedulerConnector):
    """Each offer that it is given is read at most once, and released exactly once."""

    def __init__(self, fingerprint: str, num_ranks: int, own_ranks: list[Peer]) -> None:
        """`own_ranks` is empty for an engine that makes no offers."""
        self._fingerprint = fingerprint
        self._num_ranks = num_ranks
        self._own_ranks = own_ranks
        self._free_leases = list(reversed(range(NUM_WORDS)))
        self._new_jobs: list[CopyJob] = []

    def take_jobs(self) -> list[CopyJob]:
        jobs = self._new_jobs
        self._new_jobs = []
        return jobs

    # Making offers.

    def offer(self, sequence: Sequence) -> KVOffer | None:
        """Lease the longest prefix that a request with the same prompt could reuse, if there is one."""
        kv = self.kv
        num_given = len(sequence.token_ids) - 1  # it has just got its first token
        hashes = kv.reusable_hashes(sequence, num_given - 1)  # the reader computes the last, for its logits
        prefix = kv.prefix_blocks(sequence, hashes, kv.find_prefix(sequence, hashes))
        by_key = {entry.key: entry.block for entry in prefix if entry.block is not None}
        if not (by_key and self._free_leases):
            return None
        blocks = list(by_key.values())
        kv.pool.acquire(0, blocks)  # they are all in the pool, so this cannot fail
        lease = self._free_leases.pop()
        number = self.jobs.open(partial(self._end_lease, lease, blocks))
        self._new_jobs.append(HoldLease(number, lease))
        self.counts.num_offers += 1
        return KVOffer(self._fingerprint, lease, by_key, kv.pool.num_blocks, self._own_ranks)

    def _end_lease(self, lease: int, blocks: list[int], was_released: bool) -> None:
        self.kv.pool.release(blocks)
        self._free_leases.append(lease + NUM_WORDS)
        if not was_released:
            logger.warning("No decode worker has taken a prompt's KV in time (`kv_lease_duration`)")
            self.counts.num_expired_offers += 1
        self.counts.num_ended_offers += 1

    # Taking them up.

    def has(self, sequence: Sequence, key: bytes) -> bool:
        offer = sequence.remote_kv
        return offer is not None and self._fits(offer) and key in offer.blocks

    def _fits(self, offer: KVOffer) -> bool:
        return offer.fingerprint == self._fingerprint and len(offer.peers) == self._num_ranks

    def load(self, sequence: Sequence, keys: list[bytes], blocks: list[int], on_end: OnEnd) -> None:
        offer = sequence.remote_kv
        assert offer is not None
        sequence.remote_kv = None
        number = self.jobs.open(partial(self._end_read, offer, on_end))
        peer_blocks = [offer.blocks[key] for key in keys]
        self._new_jobs.append(ReadFromPeer(number, offer.peers, offer.lease, peer_blocks, blocks))

    def _end_read(self, offer: KVOffer, on_end: OnEnd, has_succeeded: bool) -> None:
        self._release(offer)
        on_end(has_succeeded)

    def settle(self, sequence: Sequence) -> None:
        offer = sequence.remote_kv
        if offer is None:
            return
        sequence.remote_kv = None
        if not self._fits(offer):
            logger.warning(
                "A prompt is computed again, as the prefill worker's KV does not fit. Give both workers "
                "the same versions of Despina and transformers, weights, model settings and kind of device"
            )
            self.counts.num_failed_loads += 1
        self._release(offer)

    def _release(self, offer: KVOffer) -> None:
        number = self.jobs.open(lambda has_succeeded: None)
        self._new_jobs.append(ReleaseLease(number, offer.peers, offer.lease))
