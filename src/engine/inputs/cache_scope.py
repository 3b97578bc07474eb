"""Decides with whom a request shares cached work.

Requests share nothing unless their `cache_salt` is the same. A request that names its end user shares only
the head of its conversation, which is the system text and the tools, with other users.
"""

import hashlib
import threading
from array import array
from collections.abc import Callable, Hashable, Sequence

import msgspec
from cachetools import LRUCache

from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.request import CacheScope

# The parameters that make a scope.
SCOPE_PARAMS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")

_KEPT_HEAD_TOKENS = 1 << 20
_MAX_REPORTED_SALT = 1024  # characters. Every block's event has the salt, so a longer one gives its digest


def _digest(*texts: str) -> bytes:
    """Hash `texts` so that no other way to split them gives the same. If all are empty, so is the result."""
    if not any(texts):
        return b""
    return hashlib.sha256(msgspec.json.encode(texts)).digest()


def scope_of(params: SamplingParams) -> CacheScope:
    """Return a request's scope. Two requests have the same user only if all three of its names agree."""
    user = _digest(params.user, params.safety_identifier, params.prompt_cache_key)
    tenant = _digest(params.cache_salt)
    salt = params.cache_salt if len(params.cache_salt) <= _MAX_REPORTED_SALT else tenant.hex()
    return CacheScope(tenant, user, salt)


def private_key(content_hash: bytes, scope: CacheScope) -> bytes:
    """Return the key under which only `scope` finds the content, in any cache of media."""
    fields = msgspec.msgpack.encode([content_hash, scope.tenant, scope.user])
    return hashlib.sha256(fields).digest()


class SharedHeads:
    """Finds how many of a prompt's first tokens its user shares with others.

    A head is a text that was made without anything of the user's. Only tokens that the prompt has in common
    with it are shared, so no template or tokenizer can make a user's words shared. A head can be long, and
    comes again with every request, so its tokens are kept.
    """

    def __init__(self, tokenize: Callable[[str, bool], list[int]]) -> None:
        """`tokenize` takes a text, and whether to add special tokens."""
        self._tokenize = tokenize
        self._recent: LRUCache[Hashable, Sequence[int]] = LRUCache(_KEPT_HEAD_TOKENS, _size_of)
        self._lock = threading.Lock()

    def count_shared(
        self, token_ids: list[int], head: str, add_special_tokens: bool, scope: CacheScope
    ) -> int:
        """Return how many of the first `token_ids` are also the first tokens of `head`."""
        head_ids = self._tokens_of(head, add_special_tokens, scope)
        count = 0
        for own_id, head_id in zip(token_ids, head_ids, strict=False):
            if own_id != head_id:
                break
            count += 1
        return count

    def _tokens_of(self, head: str, add_special_tokens: bool, scope: CacheScope) -> Sequence[int]:
        key = (scope.tenant, _digest(head), add_special_tokens)
        with self._lock:
            head_ids = self._recent.get(key)
        if head_ids is None:
            head_ids = array("i", self._tokenize(head, add_special_tokens))
            with self._lock:
                self._recent[key] = head_ids
        return head_ids


def _size_of(head_ids: Sequence[int]) -> int:
    """Return a head's size in the cache.

    A short head counts as a thousandth of the cache, since its key takes memory too. A huge one counts as the
    whole cache, so that it still fits.
    """
    size = max(len(head_ids), _KEPT_HEAD_TOKENS // 1024)
    return min(size, _KEPT_HEAD_TOKENS)
