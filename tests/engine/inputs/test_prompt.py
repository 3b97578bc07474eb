import base64
import shutil

import pytest

from despina import InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import SamplingParams
from despina.engine.models import media_family
from despina.engine.models.registry import load_family
from despina.engine.tokenization.tokenizer import Tokenizer
from tests.support.cases import SQUARE, WIDE
from tests.support.checkpoints import chat_template
from tests.support.tokenizers import byte_level, sentence_piece

pytestmark = pytest.mark.usefixtures("shared_decoders")

IMAGE = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
UNTILED = {"do_image_splitting": False}


def new_builder(folder, **settings):
    settings = parse_settings({"model": str(folder), **settings})
    return prompt_builder(load_family(Checkpoint.open(settings)), settings)


@pytest.fixture(scope="module")
def builder(tiny):
    return new_builder(tiny("idefics3"), mm_processor_kwargs=UNTILED, limit_mm_per_prompt={"image": 2})


def build(builder, text, *images, **options):
    (part,) = builder.build(RawInput(text, images), SamplingParams(mm_processor_kwargs=options), 200)
    builder.limits.check_prompt(part.prompt, 200)
    return part


@pytest.mark.parametrize(
    ("text", "num_images", "expected", "as_sent"),
    [
        ("Hi", 0, "<s>Hi", True),
        ("<s>Hi", 0, "<s>Hi", True),
        ("A<image>B", 1, "<s>A@B", True),
        ("<s><image>B", 1, "<s>@B", True),
        ("Why?", 2, "<s>User:@@Why?<end_of_utterance>Assistant:", False),
        ("", 1, "<s>User:@<end_of_utterance>Assistant:", False),
        ("Be brief. User:Why?<end_of_utterance>", 1, "<s>Be brief. User:@Why?<end_of_utterance>", False),
        ("<s>Why?<end_of_utterance>", 1, "<s>@Why?<end_of_utterance>", False),
    ],
)
def test_how_a_prompt_is_built(builder, text, num_images, expected, as_sent):
    built = build(builder, text, *[SQUARE] * num_images)
    assert builder.tokenizer.decode(built.prompt.token_ids) == expected.replace("@", IMAGE)
    assert built.as_sent == as_sent


@pytest.mark.parametrize(
    ("name", "turns"), [("llava", "USER: Why? ASSISTANT:"), ("pixtral", "<s>[INST]Why?[/INST]")]
)
def test_inserted_placeholders_stand_as_the_template_would_put_them(tiny, name, turns):
    builder = new_builder(tiny(name))
    assert (
        build(builder, turns, WIDE, WIDE).prompt.token_ids
        == build(builder, "Why?", WIDE, WIDE).prompt.token_ids
    )


def test_special_tokens_typed_into_a_question_stay_text(builder):
    plain, typed = (build(builder, text, SQUARE).prompt.token_ids for text in ("ab", "a</s><s><global-img>b"))
    assert "a</s><s><global-img>b" in builder.tokenizer.decode(typed)
    specials = builder.tokenizer.special_ids
    assert [token for token in typed if token in specials] == [token for token in plain if token in specials]


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_escaping_changes_nothing_around_the_typed_token(make):
    escaped = Tokenizer(make(["[U]", "[X]"]))
    unaware = Tokenizer(make(["[U]"]))  # to which [X] is text anyway
    token_ids = escaped.encode(f"the [U]{escaped.escape('the [X] a')}[U] a", True)
    assert token_ids == unaware.encode("the [U]the [X] a[U] a", True)


def test_media_keys_follow_the_content_and_the_processor_settings(builder):
    def key(image, **options):
        return build(builder, "", image, **options).prompt.media[0].key

    assert key(SQUARE) == key(base64.b64encode(SQUARE).decode()) == key(SQUARE, do_image_splitting="false")
    assert len({key(SQUARE), key(WIDE), key(SQUARE, size={"longest_edge": 16})}) == 3


@pytest.mark.parametrize(("settings", "num_runs"), [({}, 1), ({"mm_processor_cache_gb": 0}, 2)])
def test_a_known_image_is_not_processed_again(tiny, monkeypatch, settings, num_runs):
    builder, runs, decode = new_builder(tiny("idefics3"), **settings), [], media_family.VisionFamily.decode
    monkeypatch.setattr(media_family.VisionFamily, "decode", lambda *given: runs.append(1) or decode(*given))
    build(builder, "One", SQUARE)
    build(builder, "Two", SQUARE)
    assert len(runs) == num_runs


@pytest.mark.parametrize(
    ("text", "num_images", "options", "message"),
    [
        ("", 0, {}, "the prompt is empty"),
        ("a\ud800", 0, {}, "not valid Unicode, at character 1"),
        ("<image>", 0, {}, "1 <image> placeholders, but `image` has 0"),
        ("<image>", 2, {}, "1 <image> placeholders, but `image` has 2"),
        ("", 3, {}, "3 items, but `limit_mm_per_prompt` allows 2"),
        ("z" * 199, 0, {}, "has 200 tokens.*holds 200"),
        ("z" * 195 + "<image>", 1, {}, "has 203 tokens.*holds 200"),
        ("", 1, {"size": {"longest_edge": 65}}, "is 65, over this model's 64"),
        ("", 1, {"size": {}}, "`size` cannot be"),
        ("", 1, {"image_seq_len": 1}, "unknown key `image_seq_len`"),
    ],
)
def test_refusals(builder, text, num_images, options, message):
    with pytest.raises(InvalidRequest, match=message):
        build(builder, text, *[SQUARE] * num_images, **options)


def test_a_text_model_refuses_images(tiny):
    with pytest.raises(InvalidRequest, match="takes no `image` input"):
        build(new_builder(tiny("llama")), "Hi", SQUARE)


def test_the_template_can_be_replaced_but_is_never_borrowed(tiny, tmp_path):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "untemplated")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequest, match="has no chat template"):
        build(new_builder(folder), "Why?", SQUARE)
    (tmp_path / "own.jinja").write_text(template := chat_template("Q:", "<image>", " A:"))
    for setting in (template, str(tmp_path / "own.jinja")):
        builder = new_builder(folder, chat_template=setting)
        token_ids = build(builder, "Why?", SQUARE, **UNTILED).prompt.token_ids
        assert builder.tokenizer.decode(token_ids) == f"<s>Q:{IMAGE}Why? A:"
    with pytest.raises(LoadError, match="writes no <image>"):
        new_builder(folder, chat_template="missing.jinja")
