"""Small tokenizers of the two common kinds."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("a", "t"), ("i", "s")]


def _wrap(backend, specials, bos, eos, adds_bos, **options):
    backend.add_special_tokens([bos, eos, "<pad>", *specials])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A $B:1", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token="<pad>", **options
    )


def _bpe(alphabet, merges, **options):
    tokens = [*alphabet, *("".join(pair) for pair in merges)]
    return Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))


def byte_level(specials=(), bos="<s>", eos="</s>", adds_bos=True, **options):
    """Like GPT-2's. One token, as in real vocabularies, is a full stop and half a character."""
    backend = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), [*MERGES, (".", "Ã")])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap(backend, specials, bos, eos, adds_bos, **options)


def sentence_piece(specials=(), bos="<s>", eos="</s>", adds_bos=True, **options):
    """Like Llama 2's: a space before the first word, and byte tokens for rare characters."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    backend = _bpe(alphabet, [*MERGES, ("▁", "the"), ("▁", "a")], byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return _wrap(backend, specials, bos, eos, adds_bos, **options)


def gemma3_pieces():
    """Like Gemma 3's: no space before the first word, and one token for a run of newlines."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
    newlines = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    backend = _bpe(alphabet, [*MERGES, *newlines], byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    specials = ["<start_of_turn>", "<end_of_turn>", *named.values()]
    return _wrap(backend, specials, "<bos>", "<eos>", adds_bos=True, extra_special_tokens=named)


class OptFiles:
    """Saves as OPT's was published: a vocabulary and merges, with no tokenizer.json and no class name."""

    pad_token_id, bos_token_id, eos_token_id = 1, 2, 2
    tokens = (
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, MERGES),
    )

    def __len__(self):
        return len(self.tokens)

    def save_pretrained(self, folder):
        specials = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
        config = {
            name: {"content": text, "normalized": True, "__type": "AddedToken"}
            for name, text in specials.items()
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True}))
        (folder / "vocab.json").write_text(json.dumps({token: id_ for id_, token in enumerate(self.tokens)}))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, MERGES), ""]))


def unigram():
    """Like Fuyu's: its image tokens are plain pieces, and each text gets a space in front."""
    pieces = ["<unk>", "▁", "|SPEAKER|", "|NEWLINE|", "▁the", "in", *map(chr, range(33, 127))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return _wrap(backend, [], "<s>", "|ENDOFTEXT|", adds_bos=True)
