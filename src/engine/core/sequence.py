"""One request's progress through the scheduler."""

from despina.engine.core.block_keys import BlockKeys
from despina.engine.core.request import FinishReason, Request


class Sequence:
    def __init__(self, request: Request, block_size: int) -> None:
        self.request = request
        self.token_ids = list(request.prompt.token_ids)  # the prompt, then the output
        self.num_prompt_tokens = len(self.token_ids)
        self.block_keys = BlockKeys(request.prompt, block_size)
        # These hold while it runs.
        self.seat = -1
        self.block_ids: list[int] = []
        self.num_computed = 0  # tokens whose KV is in the pool

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        if len(self.token_ids) - self.num_prompt_tokens >= self.request.max_tokens:
            return "length"
        return None
