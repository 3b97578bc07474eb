"""Choices, token rules, structured output, LoRA, embeddings and metrics, through the real server."""

import json
import re
import shutil
import time
from collections import Counter

import jsonschema
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from tritonclient.utils import InferenceServerException

from despina.backend.metric_names import COUNTERS, GAUGES, TRITON_HISTOGRAMS
from tests.support.adapters import adapted_oracle
from tests.support.cases import CASES, SQUARE
from tests.support.harness import SMALL
from tests.support.media import picture
from tests.support.metrics import parameter, read_metrics
from tests.support.oracle import Case
from tests.support.server import EVERY_OUTPUT, add_model, assert_responses_match, text_of, wait_for

TEXT = Case("the rain in the hills is thin at this time of the year")
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 6},
        "total": {"type": "integer", "minimum": 1, "maximum": 500},
        "paid": {"enum": ["cash", "card", None]},
        "items": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["shop", "total", "items"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("doll", "sheep")}
    return {
        name: (folder, adapted_oracle(tiny("idefics3"), folder, seed))
        for seed, (name, folder) in enumerate(folders.items())
    }


@pytest.fixture(scope="module", autouse=True)
def model(server, tiny, adapted):
    # Without prefix caching, so that nothing but `n` makes prompts share blocks.
    settings = SMALL | {"enable_lora": "true", "max_num_seqs": 64, "enable_prefix_caching": False}
    settings |= {"model": tiny("idefics3"), "num_gpu_blocks_override": 400}
    add_model(server.repository, "options", settings, "vllm", parameter("REPORT_CUSTOM_METRICS"))
    version = server.repository / "options" / "1"
    shutil.copytree(adapted["doll"][0], version / "loras" / "doll")
    (version / "multi_lora.json").write_text(
        json.dumps({"doll": "loras/doll", "sheep": str(adapted["sheep"][0])})
    )
    server.client.load_model("options")
    yield
    server.client.unload_model("options")
    wait_for(lambda: "successfully unloaded 'options'" in server.log, 30)


def choices(server, text=TEXT.text, stream=False, image=(), **sampling):
    """For each choice, its text, its tokens and its finish reason."""
    media = {"image": list(image)} if image else {}
    responses = server.start(
        "options",
        sampling={"logprobs": 0, **sampling},
        text_input=text,
        stream=stream,
        exclude_input_in_output=True,
        **media,
        **EVERY_OUTPUT,
    ).rest(whole=True)
    assert all(sum(one["num_output_tokens"]) and len(one["num_input_tokens"]) == 1 for one in responses)
    return [
        (
            "".join(one["text_output"][index] for one in responses),
            [int(next(iter(step))) for one in responses for step in json.loads(one["logprobs"][index])],
            responses[-1]["finish_reason"][index],
        )
        for index in range(sampling.get("n", 1))
    ]


def settled_metrics(server):
    """Once a request sent after all others has been counted, and the engine has reported since."""
    before = read_metrics(server, "options")["despina:refusals_total"]
    with pytest.raises(InferenceServerException):
        server.ask("options", text_input="")
    wait_for(lambda: read_metrics(server, "options")["despina:refusals_total"] > before, 10)
    time.sleep(0.6)
    return Counter(read_metrics(server, "options"))


def test_choices_are_the_samples_of_consecutive_seeds_and_share_their_prompt(server, oracle):
    options = {"text": "What is this?", "image": [SQUARE], "max_tokens": 30, "stop": ["e", "a"]}
    alone = [choices(server, seed=7 + index, **options)[0] for index in range(4)]
    assert len({len(token_ids) for _, token_ids, _ in alone}) > 1
    before = settled_metrics(server)
    assert choices(server, n=4, seed=7, **options) == alone
    shared = (settled_metrics(server) - before)["vllm:prefix_cache_hits_total"]
    length = len(oracle("idefics3").answer(CASES["idefics3"][0], 1).prompt_ids)
    assert shared == 3 * ((length - 1) // 16 * 16) > 0
    assert choices(server, n=4, seed=7, stream=True, **options) == alone


def test_samples_follow_transformers_logits_processors(server, oracle):
    expected = oracle("idefics3").answer(TEXT, 1)
    with torch.no_grad():
        logits = oracle("idefics3").model(torch.tensor([expected.prompt_ids])).logits[:, -1]
    best, second, *_, unlikely = logits[0].topk(40).indices.tolist()
    processors = hf.LogitsProcessorList(
        [
            hf.SequenceBiasLogitsProcessor([[[unlikely], 3.0], [[second], -0.5]]),
            hf.SuppressTokensLogitsProcessor([best]),
            hf.RepetitionPenaltyLogitsProcessor(1.5),
            hf.TemperatureLogitsWarper(0.7),
            hf.MinPLogitsWarper(0.02),
            hf.TopKLogitsWarper(12),
            hf.TopPLogitsWarper(0.9),
        ]
    )
    wanted = processors(torch.tensor([expected.prompt_ids]), logits)[0].softmax(-1) * 2048
    options = {"temperature": 0.7, "min_p": 0.02, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.5}
    options |= {"logit_bias": {unlikely: 3, second: -0.5}, "n": 128, "max_tokens": 1}
    options["allowed_token_ids"] = [token for token in range(logits.shape[1]) if token != best]
    drawn = [ids[0] for seed in range(0, 2048, 128) for _, ids, _ in choices(server, seed=seed, **options)]
    observed, kept = torch.tensor(drawn).bincount(minlength=len(wanted)), wanted > 0
    assert torch.equal(observed > 0, kept) and kept[unlikely] and kept.sum() > 4
    assert ((observed - wanted)[kept] ** 2 / wanted[kept]).sum() < kept.sum() + 4 * (2 * kept.sum()) ** 0.5


def test_min_tokens_holds_off_end_tokens_and_stop_strings(server, oracle):
    end = oracle("idefics3").tokenizer.eos_token_id
    ((_, token_ids, reason),) = choices(server, logit_bias={end: 100}, min_tokens=5)
    assert (len(token_ids), token_ids.index(end), reason) == (6, 5, "stop")
    (letter,) = oracle("idefics3").tokenizer.encode("z", add_special_tokens=False)
    assert choices(server, allowed_token_ids=[letter], stop="z", min_tokens=3)[0][::2] == ("zzz", "stop")


def test_bad_words_are_cut_off_at_their_last_token(server, oracle):
    encode = oracle("idefics3").tokenizer.encode
    z, q = (encode(letter, add_special_tokens=False)[0] for letter in "zq")
    options = {"logit_bias": {z: 100, q: 70}, "max_tokens": 7}
    assert choices(server, **options)[0][0] == "zzzzzzz"
    assert choices(server, bad_words=["zzz"], **options)[0][0] == "zzqzzqz"
    assert choices(server, bad_words=["z"], **options)[0][0] == "qqqqqqq"


def test_request_parameters_may_all_be_strings(server):
    typed = {"n": 2, "seed": 3, "min_tokens": 4, "logit_bias": {"70": 2.5}, "bad_words": ["the"]}
    typed |= {"structured_outputs": {"regex": "[a-z ]{9}"}, "lora_name": "doll", "ignore_eos": False}
    typed |= {"allowed_token_ids": list(range(280)), "spaces_between_special_tokens": False}
    strings = {key: value if isinstance(value, str) else json.dumps(value) for key, value in typed.items()}
    (expected,) = server.start("options", sampling=typed, text_input="the").rest(whole=True)
    assert server.start("options", parameters=strings, text_input="the").rest(whole=True) == [expected]
    assert [bool(re.fullmatch("the[a-z ]{9}", text)) for text in expected["text_output"]] == [True, True]


def test_fifty_sampled_answers_about_an_image_fit_their_schema(server):
    answers = choices(
        server, "Read this", image=[SQUARE], n=50, seed=0, structured_outputs={"json": SCHEMA}, max_tokens=900
    )
    assert {reason for *_, reason in answers} == {"stop"} and len({text for text, *_ in answers}) == 50
    for text, *_ in answers:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{3}-é[xy]"}, r"[0-9]{3}-é[xy]"),
        ({"choice": ["a.b", 'say "no"']}, r'a\.b|say "no"'),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: "go " WAY\nWAY: "up" | "down"'}, "go (up|down)"),
        ({"json": '{"const": {"a": [1]}}', "disable_any_whitespace": True}, r'\{"a":\[1\]\}'),
    ],
)
def test_each_kind_of_structure(server, structure, pattern):
    answers = choices(server, n=6, seed=0, structured_outputs=structure, max_tokens=200)
    assert all(re.fullmatch(pattern, text) and reason == "stop" for text, _, reason in answers), answers


def test_json_object_starts_an_object(server):
    ((text, *_),) = choices(server, structured_outputs={"json_object": True}, max_tokens=3)
    assert text.startswith("{")


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ({"structured_outputs": {"regex": "(a"}}, "is not valid: (?s:.*)unclosed group"),
        ({"structured_outputs": {"json": {"type": "colour"}}}, "is not valid: .*colour"),
        ({"structured_outputs": {"json": "{"}}, "is not valid"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "is not valid: .*missing"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a"}, "allowed_token_ids": [1], "n": 3}, "leave no token"),
        ({"logit_bias": {"99999": 1}}, "`logit_bias` holds 99999, outside the vocabulary"),
        ({"allowed_token_ids": [99999]}, "`allowed_token_ids` holds 99999"),
        ({"min_tokens": 9, "max_tokens": 3}, "`min_tokens` is 9, over `max_tokens` of 3"),
        ({"lora_name": "cow"}, r"^LoRA cow is not supported, we currently support \['doll', 'sheep'\]$"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause_and_harms_no_other(server, oracle, sampling, message):
    other = server.start("options", text_input=TEXT.text, sampling={"logprobs": 1}, **EVERY_OUTPUT)
    with pytest.raises(InferenceServerException, match=message):
        server.ask("options", text_input="the", sampling=sampling)
    assert_responses_match(other.rest(), oracle("idefics3").answer(TEXT, 16, ignore_eos=False))


def test_adapters_and_the_base_model_answer_at_once_as_peft_does(server, oracle, adapted):
    case, oracles = CASES["idefics3"][0], {None: oracle("idefics3")} | {k: v[1] for k, v in adapted.items()}
    sampling = {"logprobs": 5, "max_tokens": 24, "ignore_eos": True}
    calls = {
        name: server.start(
            "options",
            text_input=case.text,
            image=[SQUARE],
            sampling=sampling | {"lora_name": name},
            **EVERY_OUTPUT,
        )
        for name in oracles
    }
    answers = {name: call.rest() for name, call in calls.items()}
    for name, responses in answers.items():
        assert_responses_match(responses, oracles[name].answer(case, 24))
    assert len(set(map(text_of, answers.values()))) == 3


@pytest.mark.parametrize(("as_ids", "size"), [(False, None), (True, 8)])
def test_an_embedding_is_the_last_hidden_state_normalised(server, oracle, as_ids, size):
    token_ids = oracle("idefics3").answer(TEXT, 1).prompt_ids
    states = oracle("idefics3").model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    request = {
        "input": token_ids if as_ids else TEXT.text,
        "pooling_params": {"dimensions": [size]} if size else {},
    }
    (response,) = server.ask("options", embedding_request=json.dumps(request), text_input="", **EVERY_OUTPUT)
    vector = torch.tensor(json.loads(response["text_output"]))
    torch.testing.assert_close(vector, F.normalize(states[-1][0, -1, :size], dim=0), atol=1e-5, rtol=1e-4)
    assert (response["num_input_tokens"], response["num_output_tokens"]) == (len(token_ids), 0)


@pytest.mark.parametrize(
    ("request_json", "message"),
    [
        ("{", "`embedding_request` is not valid"),
        ('{"input": []}', "empty `input`"),
        ('{"input": [99999]}', "outside the vocabulary"),
        ('{"input": "a", "pooling_params": {"dimensions": [9999]}}', "`dimensions` is 9999, but"),
    ],
)
def test_a_bad_embedding_request_is_refused(server, request_json, message):
    with pytest.raises(InferenceServerException, match=message):
        server.ask("options", embedding_request=request_json)


def test_metrics_count_what_was_served(server, oracle):
    before, length = settled_metrics(server), len(oracle("idefics3").answer(TEXT, 1).prompt_ids)
    choices(server, n=2, max_tokens=7, ignore_eos=True)
    after = settled_metrics(server)
    expected = {
        "vllm:prompt_tokens_total": 2 * length,
        "vllm:generation_tokens_total": 14,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:time_per_output_token_seconds_count": 12,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_prompt_tokens_sum": 2 * length,
        "vllm:request_generation_tokens_sum": 14,
        ("vllm:request_params_n_bucket", 1): 0,
        ("vllm:request_params_n_bucket", 2): 1,
        "despina:refusals_total": 1,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert {*COUNTERS, *GAUGES, *(f"{name}_sum" for name in TRITON_HISTOGRAMS)} <= after.keys()
    edges = [key[1] for key in after if key[0] == "vllm:request_prompt_tokens_bucket"]
    assert edges == [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, float("inf")]


def test_gauges_follow_the_load_and_media_have_their_counters(server):
    before = settled_metrics(server)
    sampling = {"n": 128, "max_tokens": 900, "ignore_eos": True}
    call = server.start("options", text_input="Why?", image=[picture(90, 90, 77)], sampling=sampling)
    of_the_load = GAUGES.keys() - {"despina:slow_fallbacks"}
    wait_for(lambda: all(read_metrics(server, "options")[name] > 0 for name in of_the_load), 30)
    assert read_metrics(server, "options")["despina:slow_fallbacks"] == 0
    wait_for(lambda: read_metrics(server, "options")["vllm:num_preemptions_total"] > 0, 60)
    call.cancel()
    wait_for(lambda: all(abs(read_metrics(server, "options")[name]) < 1e-9 for name in GAUGES), 30)
    grown = settled_metrics(server) - before
    assert all(grown[f"despina:{name}_total"] for name in ("media_decoding_seconds", "encoder_seconds"))
