"""Puts a text, or a query and a document, into the chat template of a model that gives vectors or scores.

As in sentence-transformers and vLLM, a text is a `user` message, a pair has the roles `query` and `document`,
and a prompt is a `system` message or the variable `instruction`.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from despina.engine.chat.messages import Part
from despina.engine.config.recipe import Recipe, TokenLogits
from despina.engine.inputs.prompt_builder import PromptBuilder
from despina.engine.models.family_summary import PromptFamily
from despina.errors import InvalidRequest, describe

Content = str | list[Part]  # a list may hold media

_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)


class _PublishedPrompt(NamedTuple):
    """What a reranker was trained on, though its checkpoint has only the chat model's template."""

    text: str
    default_instruction: str


_PUBLISHED_PROMPTS = {
    "qwen3": _PublishedPrompt(
        _JUDGE + "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "Given a web search query, retrieve relevant passages that answer the query",
    ),
    "qwen3_vl": _PublishedPrompt(
        _JUDGE + "<Instruct>: {instruction}<Query>:{query}\n<Document>:{document}<|im_end|>\n"
        "<|im_start|>assistant\n",
        "Given a search query, retrieve relevant candidates that answer the query.",
    ),
}
# A template is tried on these, to see how it takes each.
_SAMPLE_TEXT = {"user": "Despina asks"}
_SAMPLE_PAIR = {"query": "Despina asks", "document": "Despina finds"}
_SAMPLE_PROMPT = "Despina listens"
_SAMPLE_ROLE = "despina"


class _Form(NamedTuple):
    """A way to hand texts to a template."""

    has_parts: bool  # a message's content is a list
    prompt_role: str | None  # `system`, `instruction` for the variable, or None if it takes no prompt


class PoolingTemplate:
    """Writes inputs for `Tokenizer.encode` without special tokens. The user's texts stay plain text."""

    def __init__(self, family: PromptFamily, recipe: Recipe, prompts: PromptBuilder) -> None:
        self._template = prompts.template
        self._tokenizer = prompts.tokenizer
        self.variables = {"add_generation_prompt": False, **recipe.template_options}
        self._text_form = self._find_form(_SAMPLE_TEXT)
        self._pair_form = self._find_form(_SAMPLE_PAIR)
        if recipe.has_tokens_by_text and not prompts.settings.chat_template and self._writes_any_role():
            self._pair_form = None  # it is a chat model's, and no reranker was trained on what it would write
        self._published = None
        if self._pair_form is None and self._answers_yes_or_no(recipe):
            self._published = _PUBLISHED_PROMPTS.get(family.model_type)
        self._reads_task = self._differs_by_task()

    def text(self, text: Content, prompt: str | None) -> str:
        return self._write({"user": text}, prompt, self._text_form)

    def pair(self, query: Content, document: Content, prompt: str | None) -> str:
        if self._published is None:
            return self._write({"query": query, "document": document}, prompt, self._pair_form)
        if isinstance(query, str) and query.startswith(_JUDGE):
            raise InvalidRequest(
                "the query already has the reranker's prompt around it; send the bare query and documents, "
                "and any instruction apart"
            )
        return self._published.text.format(
            instruction=self._as_string(prompt or self._published.default_instruction),
            query=self._as_string(query),
            document=self._as_string(document),
        )

    def _as_string(self, content: Content) -> str:
        return str(self._template.user_content(content, as_list=False))

    def _write(self, texts: Mapping[str, Content], prompt: str | None, form: _Form | None) -> str:
        if form is None:
            roles = " and ".join(f"`{role}`" for role in texts)
            raise InvalidRequest(
                f"this model needs a chat template that writes the messages of {roles}; set `chat_template`"
            )
        if prompt and form.prompt_role is None:
            raise InvalidRequest("this model's chat template has no place for a prompt or an instruction")
        if self._reads_task:
            raise InvalidRequest(
                "this model's chat template reads the variable `task`, which is not supported; "
                "set `chat_template`"
            )
        try:
            return self._render(texts, prompt, form)
        except Exception as error:
            raise InvalidRequest(f"the chat template refuses the input: {describe(error):.300}") from error

    def _render(self, texts: Mapping[str, Content], prompt: str | None, form: _Form, **variables: Any) -> str:
        if prompt and form.prompt_role == "system":
            texts = {"system": prompt, **texts}
        elif prompt:
            variables["instruction"] = self._as_string(prompt)
        messages = []
        for role, text in texts.items():
            content = self._template.user_content(text, as_list=form.has_parts)
            messages.append({"role": role, "content": content})
        return self._template.apply(messages, **self.variables | variables)

    # What the template takes.

    def _try(self, samples: Mapping[str, str], form: _Form, **variables: Any) -> str:
        """Return the template's text for `samples`, or nothing if it refuses them."""
        if self._template.source_text:
            with suppress(Exception):
                return self._render(samples, form.prompt_role and _SAMPLE_PROMPT, form, **variables)
        return ""

    def _find_form(self, samples: Mapping[str, str]) -> _Form | None:
        for prompt_role, has_parts in product(("system", "instruction", None), (False, True)):
            form = _Form(has_parts, prompt_role)
            text = self._try(samples, form)
            expected = [*samples.values(), _SAMPLE_PROMPT] if prompt_role else samples.values()
            is_dumped = has_parts and ("'type': 'text'" in text or '"type": "text"' in text)
            if not is_dumped and all(sample in text for sample in expected):
                return form
        return None

    def _writes_any_role(self) -> bool:
        form = self._pair_form
        return form is not None and _SAMPLE_ROLE in self._try({_SAMPLE_ROLE: "a", "document": "b"}, form)

    def _differs_by_task(self) -> bool:
        """Whether it writes a query otherwise than a document, as sentence-transformers lets it."""
        form = self._text_form
        if form is None or "task" in self.variables:
            return False
        return len({self._try(_SAMPLE_TEXT, form, task=task) for task in ("query", "document")}) > 1

    def _answers_yes_or_no(self, recipe: Recipe) -> bool:
        classifier = recipe.heads.get("classify")
        step = classifier.steps[0] if classifier and classifier.steps else None
        if not isinstance(step, TokenLogits) or not step.is_difference:
            return False
        for token, word in zip(step.tokens, ("yes", "no"), strict=True):
            if token != word and [token] != self._tokenizer.encode(word, add_special_tokens=False):
                return False
        return True
