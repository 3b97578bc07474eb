"""Brings an input's tokens within the request's limit, or refuses the input."""

from despina.engine.pooling.plan import LengthRule
from despina.engine.pooling.wire import Side
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import ContextOverflow, InvalidRequest

_MIN_CHARACTERS = 1 << 14  # a shorter text is tokenised whole
_CHARACTERS_PER_TOKEN = 8  # more than in a usual text
_BOUNDARY_TOKENS = 128  # the most tokens that cutting a text can change


def keep(token_ids: list[int], count: int | None, side: Side) -> list[int]:
    """Return at most `count` of `token_ids`, dropping the others from `side`."""
    if count is None or len(token_ids) <= count:
        return token_ids
    if side == "right":
        return token_ids[:count]
    return token_ids[len(token_ids) - count :]


def text_of_tokens(text: str, tokenizer: Tokenizer, count: int, side: Side) -> str:
    """Return the part of `text` that `keep` would leave the tokens of.

    A character may have several tokens, and a token's offsets may leave out its spaces, or be empty.
    """
    offsets = tokenizer.token_offsets(text)
    if len(offsets) <= count:
        return text
    if not count:
        return ""
    if side == "right":
        _, end_of_kept = offsets[count - 1]
        start_of_dropped, _ = offsets[count]
        return text[: min(end_of_kept, start_of_dropped, len(text) - 1)]
    _, end_of_dropped = offsets[-count - 1]
    return text[max(end_of_dropped, 1) :]


def useful_part(text: str, tokenizer: Tokenizer, rule: LengthRule) -> str:
    """Drop the part of a huge `text` that lies far past the limit: tokenising megabytes takes seconds."""
    size = max(_MIN_CHARACTERS, _CHARACTERS_PER_TOKEN * rule.limit)
    while size < len(text):
        part = text[:size] if rule.side == "right" else text[-size:]
        if len(tokenizer.encode(part, add_special_tokens=False)) > rule.limit + _BOUNDARY_TOKENS:
            return part
        size *= 2
    return text


def too_long(num_tokens: int, rule: LengthRule) -> ContextOverflow:
    """Return the refusal of an input. One far past the limit may have been counted only in part."""
    bound = "at least " if num_tokens > rule.limit + _BOUNDARY_TOKENS else ""
    message = f"the prompt is too long: it has {bound}{num_tokens} tokens, and the limit is {rule.limit}"
    if rule.truncates:
        return ContextOverflow(f"{message}, and it cannot be truncated to that")
    return ContextOverflow(f"{message}; shorten it, or set `truncate_prompt_tokens` to -1 to cut it")


def room_for_text(num_tokens: int, num_fixed: int, rule: LengthRule) -> int:
    """Return how many of an input's own tokens may stay, beside `num_fixed` special ones."""
    if num_tokens + num_fixed <= rule.limit:
        return num_tokens
    if not rule.truncates:
        raise too_long(num_tokens + num_fixed, rule)
    if num_fixed >= rule.limit:
        raise InvalidRequest(
            f"`truncate_prompt_tokens` of {rule.limit} leaves no room beside the {num_fixed} tokens "
            "that this model adds"
        )
    return rule.limit - num_fixed


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """Shorten the longer of a pair's two lengths first, as transformers does, until both fit `room`."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    longer = room - shorter
    return (longer, shorter) if first > second else (shorter, longer)
