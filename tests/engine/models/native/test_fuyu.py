import json

import pytest
import torch
import transformers as hf

from despina import Engine, InvalidRequest
from despina.engine.startup.memory import dummy_batch
from despina.engine.tokenization.coordinates import CoordinateDetokenizer
from despina.multimodal.image import decode_image
from tests.support.cases import CASES, SQUARE
from tests.support.checkpoints import edited_copy
from tests.support.harness import SMALL, Harness
from tests.support.media import picture
from tests.support.oracle import Case


@pytest.fixture(scope="module")
def full_size(tiny, tmp_path_factory):
    """With the published processor's 1920x1080."""
    folder = tmp_path_factory.mktemp("full_size")
    config = json.loads((tiny("fuyu") / "config.json").read_text())["text_config"] | {
        "max_position_embeddings": 16384
    }
    edited_copy(tiny("fuyu"), folder, "config.json", text_config=config)
    processor = hf.AutoProcessor.from_pretrained(folder)
    processor.image_processor = hf.FuyuImageProcessor()
    processor.save_pretrained(folder)
    return folder


def test_token_counts_follow_the_image_and_memory_is_planned_for_the_largest(full_size):
    harness = Harness(full_size)
    for size, rows, columns in [
        ((30, 30), 1, 1),
        ((451, 300), 10, 16),
        ((1920, 1080), 36, 64),
        ((4000, 3000), 36, 48),
    ]:
        processed = harness.family.process(decode_image(picture(*size)), {})
        assert len(processed.token_ids) == rows * (columns + 1) + 1  # a newline a row, and <s>
    scheduled = dummy_batch(harness.family, harness.settings, token_budget=64, context_length=16384)
    assert max(end for _, _, end in scheduled.chunks) == 2340 + 1


def test_logits_are_computed_only_where_a_token_is_sampled(tiny, monkeypatch):
    harness, num_rows = Harness(tiny("fuyu")), []
    logits = harness.model.decoder.logits
    monkeypatch.setattr(
        harness.model.decoder, "logits", lambda hidden: num_rows.append(len(hidden)) or logits(hidden)
    )
    harness.run(harness.new_core(token_budget=10), CASES["fuyu"], max_tokens=2)
    assert sum(num_rows) == 2 * len(CASES["fuyu"])


def test_a_full_size_image_is_served_or_else_refused_at_once(full_size):
    image = picture(1920, 1080)
    with Engine(full_size, **SMALL) as engine:
        assert engine.generate("Why?", images=[image], max_tokens=2).num_input_tokens > 2340
        with pytest.raises(InvalidRequest, match="2 items, but this model takes 1"):
            engine.generate("Why?", images=[SQUARE, SQUARE])
        with pytest.raises(InvalidRequest, match="a <box> tag"):
            engine.generate("Read <box>388, 428, 404, 488</box>", images=[SQUARE])
        point = {"structured_outputs": {"regex": r"\x0237\x03"}, "max_tokens": 8}
        assert engine.generate("Where?", images=[picture(3840, 60)], **point).text == " <point>12, 28</point>"
    with Engine(full_size, **SMALL | {"num_gpu_blocks_override": 100}) as engine:
        with pytest.raises(InvalidRequest, match=r"has 23\d\d tokens.*holds 1601"):
            engine.generate("Why?", images=[image])
        assert engine.generate("Why?", images=[SQUARE], max_tokens=2).finish_reason


@pytest.mark.parametrize("size", [(90, 60), (2500, 40), (40, 4000)])
def test_boxes_and_points_are_written_as_transformers_writes_them(size, full_size):
    harness = Harness(full_size)
    processor, prompt = harness.family.processor, harness.prompt(Case("Where?", (picture(*size),)))

    def tokens_and_text(answer):
        pieces = [one if one.isprintable() else f"<0x{ord(one):02X}>" for one in answer]
        token_ids = processor.tokenizer.convert_tokens_to_ids(pieces)
        reader = CoordinateDetokenizer(
            harness.builder.tokenizer, prompt.token_ids, True, prompt.coordinate_scale
        )
        return token_ids, "".join(map(reader.add, token_ids)) + reader.flush()

    token_ids, text = tokens_and_text("A\x001579\x01or\x0238\x03.")
    (wanted,) = processor.post_process_box_coordinates(torch.tensor([token_ids]), torch.tensor([size[::-1]]))
    assert text == processor.tokenizer.decode(wanted) and "<box>" in text and "<point>" in text
    for malformed in ("A\x0015\x01", "\x021x\x03", "\x02123\x03", "\x001\x002"):
        assert tokens_and_text(malformed)[1] == malformed


def test_the_prompt_is_its_own_format(tiny):
    harness = Harness(tiny("fuyu"))
    text = harness.builder.tokenizer.decode(harness.prompt(Case("Why?", (picture(60, 31),))).token_ids)
    assert text == "|SPEAKER||SPEAKER||NEWLINE|" * 2 + "<s> Why?\x04"


@pytest.mark.parametrize(
    ("top", "inner", "theta"), [(25000, None, 25000), (None, None, 25000), (500, None, 500), (500, 700, 700)]
)
def test_a_stub_text_config_does_not_lose_rope_theta(tiny, tmp_path, top, inner, theta):
    text_config = json.loads((tiny("fuyu") / "config.json").read_text())["text_config"]
    del text_config["rope_parameters"]
    text_config |= {"rope_theta": inner} if inner else {}
    edited_copy(
        tiny("fuyu"), tmp_path, "config.json", text_config=text_config, rope_theta=top, rope_parameters=None
    )
    frequencies = Harness(tmp_path).family.decoder_spec().rotary.frequencies
    assert frequencies == pytest.approx([theta ** (-pair / 4) for pair in range(4)])
