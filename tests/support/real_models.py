from tests.support.media import CAT, ROCKET
from tests.support.oracle import Case

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}, "do_image_splitting": False}

VISION_CASES = {
    "one image": Case("Describe this photo.", (CAT,), is_bare=True, options=ONE_TILE),
    "two images": Case(
        "<|im_start|>User:<image>and<image>Describe the first image.<end_of_utterance>\nAssistant:",
        (ROCKET, CAT),
        options=ONE_TILE,
    ),
    "no image": Case("<|im_start|>User: Why is the sky blue?<end_of_utterance>\nAssistant:"),
    "tiled": Case(
        "Describe this photo.",
        (ROCKET,),
        is_bare=True,
        options={"size": {"longest_edge": 1024}, "do_image_splitting": True},
    ),
}
TEXT_CASES = {
    "chat": Case("<|im_start|>user\nSay hello in French.<|im_end|>\n<|im_start|>assistant\n"),
    "raw": Case("The three largest cities of Japan, 東京 among them, are"),
}
