"""Checks a request's input against the settings' limits, and against what the model can take."""

from collections.abc import Mapping, Sequence

from despina.engine.config.settings import Modality, Settings
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models.family_summary import PromptFamily
from despina.engine.request import Prompt
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import ContextOverflow, InvalidRequest

_CHUNK_LENGTH = 1 << 15  # characters, of a long text whose tokens are counted
_BOUNDARY_TOKENS = 32  # the most tokens that cutting a text into two chunks can add
_CHARACTERS_PER_TOKEN = 4  # in a usual text
# The setting that limits each of these sampling parameters.
_PARAMETER_LIMITS = {"n": "max_n", "logprobs": "max_logprobs", "prompt_logprobs": "max_logprobs"}
NO_VOCABULARY = (
    "The tokenizer has no vocabulary, so the model takes only token ids. "
    "Add the checkpoint's tokenizer.json, or set `tokenizer` to a model that has it"
)
_MMPROJ_HINT = "; a vision model in GGUF needs its mmproj file, beside it or named by the setting `mmproj`"


def check_length(num_tokens: int, context_length: int, is_partial: bool = False) -> None:
    """Refuse a prompt that leaves no room for an output. A partial count is of only the prompt's start."""
    if num_tokens >= context_length:
        bound = "more than " if is_partial else ""
        raise ContextOverflow(
            f"the prompt is too long: it has {bound}{num_tokens} tokens, but the context (`max_model_len`, "
            f"or the KV pool if that is smaller) holds {context_length}, and the output needs at least one"
        )


def _modalities(family: PromptFamily) -> list[Modality]:
    modalities: list[Modality] = []
    takes_video = family.transcribes  # Whisper takes a video's sound
    if family.media_family:
        modalities += family.media_family.modalities
        if family.media_family.video:
            takes_video = True
    if takes_video:
        modalities.append("video")
    return modalities


class PromptLimits:
    """One model's limits. Each check raises InvalidRequest."""

    def __init__(self, family: PromptFamily, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        transcriber = None
        if family.media_family:
            from despina.engine.models.transcriber import transcriber_of  # it imports torch

            transcriber = transcriber_of(family.media_family)
        self._transcribes = family.transcribes or transcriber is not None
        self._takes_context = transcriber.takes_context if transcriber else family.transcribes
        self._scores_prompts = not (family.transcribes or family.bidirectional_prompt)
        self.vocab_size = family.num_token_ids
        # The most items in a prompt, for each modality that the model takes.
        self.media = {modality: settings.media_limit(modality) for modality in _modalities(family)}
        gguf = family.checkpoint.gguf
        self._lacks_mmproj = gguf is not None and gguf.mmproj is None

    def check_params(self, params: SamplingParams) -> None:
        for name, setting in _PARAMETER_LIMITS.items():
            value = getattr(params, name) or 0
            limit = getattr(self._settings, setting)
            if value > limit:
                raise InvalidRequest(f"`{name}` is {value}, over the limit of {limit} (`{setting}`)")
        if params.prompt_logprobs is not None and not self._scores_prompts:
            raise InvalidRequest("this model does not predict its prompt, and so has no `prompt_logprobs`")
        if (params.language or params.task) and not self._transcribes:
            raise InvalidRequest("`language` and `task` are for a model that transcribes, such as Whisper")
        if params.text_is_context and not self._takes_context:
            raise InvalidRequest(
                "this model takes no context for a transcript (`prompt`, or `text_is_context`), "
                "and would answer it as a question; leave it out, or ask in a chat"
            )

    def check_media_counts(self, counts: Mapping[Modality, int], closed_inputs: Mapping[str, str]) -> None:
        for modality, count in counts.items():
            if not count:
                continue
            if modality in closed_inputs:
                raise InvalidRequest(closed_inputs[modality])
            limit = self.media.get(modality)
            if not limit:
                hint = _MMPROJ_HINT if self._lacks_mmproj and modality != "audio" else ""
                raise InvalidRequest(f"this model takes no `{modality}` input{hint}")
            if count > limit:
                raise InvalidRequest(
                    f"`{modality}` has {count} items, but `limit_mm_per_prompt` allows {limit}"
                )

    def check_text(self, text: str, context_length: int) -> None:
        """Check a text before it is tokenised."""
        self.check_bytes(text)
        self.check_long_text(text, context_length)

    def check_vocabulary(self, text: str) -> None:
        """Refuse a text that the tokenizer would drop. Such a model still serves token ids."""
        if text and not self._tokenizer.has_vocabulary:
            raise InvalidRequest(NO_VOCABULARY)

    def check_bytes(self, text: str) -> None:
        self.check_vocabulary(text)
        limit = self._settings.max_text_bytes
        num_bytes = len(text)  # a lower bound, which spares encoding a huge text
        if num_bytes <= limit:
            try:
                num_bytes = len(text.encode())
            except UnicodeEncodeError as error:
                raise InvalidRequest(f"the text is not valid Unicode, at character {error.start}") from error
        if num_bytes > limit:
            raise InvalidRequest(
                f"the text has at least {num_bytes} bytes, over the limit of {limit} (`max_text_bytes`)"
            )

    def check_long_text(self, text: str, context_length: int) -> None:
        """Refuse an over-long `text` chunk by chunk: tokenising megabytes takes seconds and gigabytes."""
        if len(text) <= max(_CHUNK_LENGTH, _CHARACTERS_PER_TOKEN * context_length):
            return
        num_tokens = 0
        for start in range(0, len(text), _CHUNK_LENGTH):
            chunk = text[start : start + _CHUNK_LENGTH]
            token_ids = self._tokenizer.encode(chunk, add_special_tokens=False)
            num_tokens += len(token_ids) - _BOUNDARY_TOKENS
            check_length(num_tokens, context_length, is_partial=True)

    def check_prompt(self, prompt: Prompt, context_length: int) -> None:
        """Check a finished prompt."""
        if not prompt.token_ids:
            raise InvalidRequest("the prompt is empty: its text makes no token")
        check_length(len(prompt.token_ids), context_length)
        self.check_token_ids(prompt.token_ids)

    def check_token_ids(self, token_ids: Sequence[int]) -> None:
        size = self.vocab_size
        smallest = min(token_ids, default=0)
        largest = max(token_ids, default=0)
        for token_id in (smallest, largest):
            if not 0 <= token_id < size:
                raise InvalidRequest(f"the prompt holds token {token_id}, outside the vocabulary of {size}")
