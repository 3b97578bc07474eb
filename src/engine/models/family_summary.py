"""What the frontend reads of a text model's family, as data that another process can send it.

A `Family` holds transformers' config, which imports torch. With a summary, the frontend does without both.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from despina.engine.models.text_rules import TextRules
from despina.engine.models.transformers.compat import drop_vocabulary_lists

if TYPE_CHECKING:
    from despina.engine.models.family import Family

_RULES = ("tokenize", "pooling_text", "pooling_tokens")


def can_summarise(family: "Family") -> bool:
    """Return whether the frontend needs none of `family`'s own code, for media or for its texts."""
    has_usual_rules = all(getattr(type(family), name) is getattr(TextRules, name) for name in _RULES)
    return has_usual_rules and family.media_family is None


class FamilySummary(TextRules):
    """Stands in for a family in the frontend. Each attribute means what it does in `Family`."""

    media_family = None

    def __init__(self, family: "Family") -> None:
        self.checkpoint = family.checkpoint
        self.model_type = family.model_type
        self.vocab_size = family.vocab_size
        self.num_token_ids = family.num_token_ids
        self.num_segments = family.num_segments
        self.config_eos_ids = family.config_eos_ids
        self.generates = family.generates
        self.transcribes = family.transcribes
        self.is_recurrent = family.is_recurrent
        self.bidirectional_prompt = family.bidirectional_prompt
        self.unpooled_pad_id = family.unpooled_pad_id
        self.refuses_last_pad = family.refuses_last_pad
        self._tokenizer = family.load_tokenizer()
        drop_vocabulary_lists(self._tokenizer)

    def load_tokenizer(self) -> Any:
        return self._tokenizer


PromptFamily: TypeAlias = "Family | FamilySummary"  # whichever of them the frontend has
