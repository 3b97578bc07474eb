"""GOT-OCR2, whose prompt format is in its processor's code and not in a chat template."""

from functools import cached_property
from typing import Any

from despina.engine.models.transformers.media import HfVisionFamily

# What the processor writes when it is given no text. A message's text takes the place of its query.
_TEMPLATE = (
    "<|im_start|>system\nYou should follow the instructions carefully and explain your answers in detail."
    "<|im_end|>"
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}{{ '\n' }}"
    "{% set images = message['content'] | selectattr('type', 'eq', 'image') | list %}"
    "{% set text = message['content'] | selectattr('type', 'eq', 'text') | map(attribute='text') | join %}"
    "{% if images %}<img>{{ '<imgpad>' * images | length }}</img>{{ '\n' }}{% endif %}"
    "{{ text or ' OCR: ' }}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


class GotOcr2(HfVisionFamily):
    """GOT-OCR2. Several images in a message are the pages of one document."""

    @cached_property
    def processor(self) -> Any:
        processor = super().processor
        processor.chat_template = processor.chat_template or _TEMPLATE
        return processor

    def placeholders(self, count: int) -> str:
        return f"<img>{self.placeholder * count}</img>\n"

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(text=[text], images=items, return_tensors="pt", **options)
