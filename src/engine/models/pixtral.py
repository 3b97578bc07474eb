"""Pixtral: LLaVA's layout, with a tower that takes an image at its own size.

Each row of [IMG] tokens ends in [IMG_BREAK], and the last in [IMG_END]. Those two keep their text
embeddings. Images are encoded singly and unpadded, so the tower reads each one's size from its shape.
"""

from typing import ClassVar

from despina.engine.models.llava import Llava
from despina.engine.models.media_family import LongestEdge, Options


class Pixtral(Llava):
    processor_options: ClassVar = {"size": LongestEdge}

    def longest_edge(self, defaults: Options) -> int:
        return int(self.processor.image_processor.size["longest_edge"])

    def markers(self, count: int) -> str:
        return self.marker * count
