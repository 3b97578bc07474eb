"""BERT and its relatives: RoBERTa, XLM-R, CamemBERT and DistilBERT."""

from dataclasses import replace
from typing import Any, ClassVar

from despina.engine.config.recipe import Dense, Head, InnerActivation
from despina.engine.layers.bert import BertDecoder, BertSpec
from despina.engine.layers.decoder import Decoder
from despina.engine.layers.rotary import Rotary
from despina.engine.layers.spec import activation_named
from despina.engine.models.family import Renames
from despina.engine.models.native.encoder_family import SKIPPED, EncoderFamily
from despina.engine.ops.interface import NormStyle
from despina.errors import LoadError

_DISTILBERT_EPS = 1e-12  # its config has no key for it

# All but the names inside a layer, in which the relatives differ.
SHARED_RENAMES: Renames = (
    (r"^model\.", ""),
    (r"^(bert|roberta|distilbert|mpnet)\.", ""),
    (r"^(pooler|cls|lm_head|pre_classifier|classifier|vocab_(transform|layer_norm|projector))\.", SKIPPED),
    (r"^embeddings\.token_type_ids$", SKIPPED),  # zeros, which some checkpoints store
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings\.", "decoder.embed_tokens."),
    (r"^embeddings\.position_embeddings\.", "decoder.embed_positions."),
    (r"^embeddings\.token_type_embeddings\.", "decoder.embed_segments."),
    (r"^embeddings\.LayerNorm\.", "decoder.norm."),
    (r"^(encoder|transformer)\.layer\.", "decoder.layers."),
)


def bert_spec(config: Any, *, mlp_size: int, activation: str, eps: float) -> BertSpec:
    """Build the spec of a BERT without token types. The arguments are what the relatives name differently."""
    return BertSpec(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=mlp_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        rotary=Rotary(()),
        norm_style=NormStyle(eps, centred=True),
        activation=activation_named(activation),
        tied_head=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        gated_mlp=False,
        keeps_keys=False,
        is_causal=False,
    )


def with_padding_id(spec: BertSpec, padding_id: int | None) -> BertSpec:
    """Return `spec` with RoBERTa's positions. The table's first rows are then not for an input's tokens."""
    if padding_id is None:
        raise LoadError("the config has no `pad_token_id`, from which this model counts its positions")
    return replace(spec, padding_id=padding_id, max_positions=spec.max_positions - padding_id - 1)


class Bert(EncoderFamily):
    """BERT, and the many models that have its architecture, such as MiniLM, E5 and BGE."""

    decoder_class: ClassVar[type[Decoder]] = BertDecoder
    weight_renames: ClassVar[Renames] = (
        *SHARED_RENAMES,
        (r"\.attention\.self\.(q|k|v)(?:uery|ey|alue)\.", r".self_attn.\1_proj."),
        (r"\.attention\.output\.dense\.", ".self_attn.o_proj."),
        (r"\.attention\.output\.LayerNorm\.", ".attention_norm."),
        (r"\.intermediate\.dense\.", ".mlp.up_proj."),
        (r"\.output\.dense\.", ".mlp.down_proj."),
        (r"\.output\.LayerNorm\.", ".mlp_norm."),
    )

    def decoder_spec(self) -> BertSpec:
        config = self.config
        spec = bert_spec(
            config,
            mlp_size=config.intermediate_size,
            activation=config.hidden_act,
            eps=config.layer_norm_eps,
        )
        return replace(spec, num_segments=config.type_vocab_size)

    @property
    def num_segments(self) -> int:
        return max(1, self.decoder_spec().num_segments)

    def sequence_head(self) -> Head:
        return self.first_token_head("bert.pooler.dense", "tanh", "classifier")

    def first_token_head(self, dense_name: str, activation: InnerActivation, classifier_name: str) -> Head:
        """Describe a head that puts the first token through a square layer, and then the classifier."""
        size = self.config.hidden_size
        dense = Dense(name=dense_name, in_size=size, out_size=size, has_bias=True, activation=activation)
        steps = (dense, self.classifier(classifier_name))
        return Head(size=self.config.num_labels, modes=("cls",), steps=steps, activation="softmax")


class Roberta(Bert):
    """RoBERTa, XLM-R or CamemBERT. They differ from BERT in their positions and their classifier."""

    def decoder_spec(self) -> BertSpec:
        return with_padding_id(super().decoder_spec(), self.config.pad_token_id)

    def sequence_head(self) -> Head:
        return self.first_token_head("classifier.dense", "tanh", "classifier.out_proj")


class DistilBert(Bert):
    """DistilBERT: a BERT under other names, and without token types."""

    weight_renames = (
        *SHARED_RENAMES,
        (r"\.attention\.(q|k|v)_lin\.", r".self_attn.\1_proj."),
        (r"\.attention\.out_lin\.", ".self_attn.o_proj."),
        (r"\.sa_layer_norm\.", ".attention_norm."),
        (r"\.ffn\.lin1\.", ".mlp.up_proj."),
        (r"\.ffn\.lin2\.", ".mlp.down_proj."),
        (r"\.output_layer_norm\.", ".mlp_norm."),
    )

    def decoder_spec(self) -> BertSpec:
        config = self.config
        return bert_spec(
            config, mlp_size=config.hidden_dim, activation=config.activation, eps=_DISTILBERT_EPS
        )

    def sequence_head(self) -> Head:
        return self.first_token_head("pre_classifier", "relu", "classifier")
