"""What a prompt builder makes of an input."""

from dataclasses import dataclass
from typing import Any

from despina.engine.chat.reply_grammar import ReplyGrammar
from despina.engine.chat.reply_parser import ReplyPlan
from despina.engine.request import LogitsRule, Prompt, TokenFilter

# One filter for an output's first token, and one for the rest.
TokenFilters = tuple[TokenFilter | None, TokenFilter | None]


@dataclass(frozen=True)
class ChildPrompt:
    """The prompt of one child request. Most inputs make one; a transcription makes one for each window."""

    prompt: Prompt
    as_sent: bool = False  # we added no template and no placeholder
    filters: TokenFilters = (None, None)
    rule: LogitsRule | None = None
    # Above 0, the child may generate this many tokens, unless the settings give `max_new_tokens`. The
    # request's `max_tokens` then limits only the output that the parent makes of its children.
    own_max_tokens: int = 0
    origin: Any = None  # for the parent request: what the prompt was made from, such as a window of speech
    reply: ReplyPlan | None = None  # if the output is to be taken apart
    reply_grammar: ReplyGrammar | None = None  # in place of the request's `structured_outputs`
