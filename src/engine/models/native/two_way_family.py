"""The base of the decoders whose config may turn them into encoders, as EmbeddingGemma's does."""

from abc import abstractmethod
from dataclasses import replace

from despina.engine.layers.spec import DecoderSpec
from despina.engine.models.family import Family
from despina.engine.models.unread_keys import attends_both_ways
from despina.errors import InvalidRequest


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

    def pooling_tokens(self, token_ids: list[int]) -> list[int]:
        """A classifier reads the last token that is no pad. In both directions, the pads change that one."""
        kept = super().pooling_tokens(token_ids)
        if len(kept) < len(token_ids) and attends_both_ways(self.config):
            raise InvalidRequest(
                "it ends with the config's `pad_token_id`, which a bidirectional classifier does not support"
            )
        return kept
