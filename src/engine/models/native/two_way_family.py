"""The base of the decoders whose config may turn them into encoders, as EmbeddingGemma's does."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

from despina.engine.layers.spec import DecoderSpec
from despina.engine.models.family import Family
from despina.engine.models.unread_keys import attends_both_ways


class TwoWayFamily(Family):
    """A decoder of text. If its tokens also see later ones, it keeps no cache and does not generate."""

    can_attend_both_ways = True

    @abstractmethod
    def causal_spec(self) -> DecoderSpec:
        """Return the spec that it has when it generates."""

    def decoder_spec(self) -> DecoderSpec:
        """In both directions, transformers takes `sliding_window` for the keys on each side, as we do."""
        spec = self.causal_spec()
        if not attends_both_ways(self.config):
            return spec
        return replace(spec, keeps_keys=False, is_causal=False, tied_head=True)

    @property
    def generates(self) -> bool:
        return super().generates and not attends_both_ways(self.config)

    @cached_property
    def refuses_last_pad(self) -> bool:
        """A classifier reads the last token that is no pad. In both directions, the pads change that one."""
        return attends_both_ways(self.config)
