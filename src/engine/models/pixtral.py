"""Pixtral: LLaVA's layout, with a tower that takes an image at its own size.

Each row of [IMG] tokens ends in [IMG_BREAK], and the last in [IMG_END]. Those two keep their text
embeddings. Images are encoded singly and unpadded, so the tower reads each one's size from its shape.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from despina.engine.models.family import LongestEdge
from despina.engine.models.llava import Llava


class Pixtral(Llava):
    processor_options: ClassVar = {"size": LongestEdge}

    def longest_edge(self, defaults: Mapping[str, Any]) -> int:
        return int(self.processor.image_processor.size["longest_edge"])
