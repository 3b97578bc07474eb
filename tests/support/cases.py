"""The requests with which each tiny checkpoint is compared with transformers."""

from tests.support.checkpoints import OPT_MODELS, TEXT_MODELS
from tests.support.media import picture
from tests.support.mixer_models import MIXER_TEXT_MODELS
from tests.support.oracle import Case
from tests.support.sound import melody

SQUARE, WIDE, TALL = picture(96, 96, 1), picture(120, 50, 2), picture(44, 110, 3)

TEXT_CASES = [
    Case("the rain in the hills is thin at this time of the year"),
    Case("the rain in the hills is thin at dawn"),
    Case("Ünï 🌧"),
]
IDEFICS3_CASES = [
    Case("What is this?", (SQUARE,), is_bare=True),
    Case("<image>Compare with <image> please", (WIDE, TALL)),
    Case("Two, untiled", (TALL, SQUARE), is_bare=True, options={"do_image_splitting": False}),
    Case("no picture at all"),
]
# One picture at the scales 1, 0.5 and 0.25, which fill different numbers of tokens or tiles.
SCALES = [Case("What is this?", (picture(side, side, 1),), is_bare=True) for side in (96, 48, 24)]
SHAPES = [Case("And this one?", (image,), is_bare=True) for image in (WIDE, TALL)]
NO_IMAGE = Case("no picture at all")


def several(placeholder):
    return [
        Case("Compare", (WIDE, SQUARE), is_bare=True),
        Case(f"{placeholder}Compare with {placeholder} please", (TALL, WIDE)),
    ]


PALIGEMMA_CASES = [*SCALES, *SHAPES, *several("<image>"), NO_IMAGE]
PIXTRAL_CASES = [*SCALES, *SHAPES, *several("[IMG]"), NO_IMAGE]
MLLAMA_CASES = [
    *SCALES,
    *SHAPES,
    Case("<|image|>Base model format", (SCALES[1].images[0],)),
    Case("<|begin_of_text|>See <|image|><|image|> and then <|image|> too", (SCALES[2].images[0], WIDE, TALL)),
    NO_IMAGE,
]
# The last two of each are short: they also run on the emulated kernels.
GEMMA3_CASES = [
    SCALES[0],
    several("<start_of_image>")[0],
    Case("<start_of_image>or<start_of_image>?", (TALL, WIDE)),
    Case("no picture"),
]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VL_CASES = [
    SCALES[0],
    several(QWEN_IMAGE)[0],
    Case("no picture"),
    Case(f"{QWEN_IMAGE}or{QWEN_IMAGE}?", (TALL, WIDE), options={"min_pixels": 512, "max_pixels": 3072}),
]
CLIPS = [melody(seconds, seed) for seed, seconds in enumerate([1.0, 3.0, 0.33])]
QWEN2_AUDIO_CASES = [
    *(Case("What is this?", audio=(clip,), is_bare=True) for clip in CLIPS[:2]),
    Case("Compare", audio=(CLIPS[2], CLIPS[0]), is_bare=True),
    Case("Is <|audio_bos|><|AUDIO|><|audio_eos|> like <|AUDIO|> at all?", audio=(CLIPS[0], CLIPS[2])),
    Case("no sound at all"),
]
WHISPER_CASES = [
    Case("", audio=(CLIPS[0],), language="en"),
    Case("Some words of context.", audio=(CLIPS[1],), language="german", task="translate"),
    Case("<|startoftranscript|><|zh|><|transcribe|><|notimestamps|>Go on", audio=(CLIPS[2],)),
]
# The first case of a model with media has one item.
CASES = dict.fromkeys(TEXT_MODELS, TEXT_CASES) | {
    "idefics3": IDEFICS3_CASES,
    "smolvlm": IDEFICS3_CASES,
    "paligemma": PALIGEMMA_CASES,
    "paligemma2": PALIGEMMA_CASES,
    "llava": [*SCALES, *SHAPES, *several("<image>"), NO_IMAGE],
    "pixtral": PIXTRAL_CASES,
    "pixtral_mistral": PIXTRAL_CASES,
    "fuyu": [*SCALES, *SHAPES, Case("Scaled down", (picture(400, 250),), is_bare=True), NO_IMAGE],
    "mllama": MLLAMA_CASES,
    "gemma3": GEMMA3_CASES,
    "qwen2_vl": QWEN_VL_CASES,
    "qwen2_5_vl": QWEN_VL_CASES,
    "qwen2_audio": QWEN2_AUDIO_CASES,
    "whisper": WHISPER_CASES,
}
HF_IMAGE_CASES = [SCALES[0], *several("<|image|>"), NO_IMAGE]
GEMMA4_AUDIO_CASES = [
    Case("Hear <|audio|> and see <|image|> and <|audio|>.", (TALL,), audio=(CLIPS[2], CLIPS[0])),
    Case("Both", (WIDE,), audio=(CLIPS[2],), is_bare=True),
    Case("What is this?", audio=(CLIPS[0],), is_bare=True),
]
MIXER_CASES = dict.fromkeys(MIXER_TEXT_MODELS | OPT_MODELS, TEXT_CASES) | {
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QWEN_VL_CASES),
    "gemma4": HF_IMAGE_CASES,
    "gemma4_audio": [SCALES[0], *GEMMA4_AUDIO_CASES, NO_IMAGE],
    "gemma4_unified": [SCALES[0], GEMMA4_AUDIO_CASES[0], NO_IMAGE],
    "llama4": HF_IMAGE_CASES,
}
