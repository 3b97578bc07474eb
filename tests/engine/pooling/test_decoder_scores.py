"""Classifiers, reward models and yes-or-no rerankers on decoders, with transformers as the oracle."""

import shutil
from queue import SimpleQueue

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from despina import Engine, InvalidRequest, LoadError
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.settings import parse_settings
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.models.registry import load_family
from despina.engine.pooling.inputs import PoolingCall
from despina.engine.pooling.token_rows import read_token_rows
from despina.engine.pooling.wire import EmbeddingRequest
from tests.support.checkpoints import decoder_config, edited_copy, randomise
from tests.support.harness import SMALL
from tests.support.module_checkpoints import PAIR_TEMPLATE, QUERY, TEXTS, assert_close
from tests.support.tokenizers import byte_level

TOKEN_IDS = [5, 80, 17, 33, 120]
LABELS = {0: "bad", 1: "fair", 2: "good"}
ORIGINAL_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
CHAT_TEMPLATE = (
    "{% for message in messages if message.role in ('system', 'user') %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
)
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SCORE_TEMPLATE = "{{ instruction | default('Rank') }}: {{ messages[0].content }} | {{ messages[1].content }}"


def save_classifier(model_class, config, folder, tokenizer):
    torch.manual_seed(0)
    config.id2label = LABELS
    model = model_class(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0, 0.3 if weight.dim() == 1 else 1.5 / weight.shape[1] ** 0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def classifier(class_name, folder):
    model_class = getattr(hf, class_name)
    tokenizer = byte_level()
    config = decoder_config(model_class.config_class, tokenizer, head_dim=12)
    return save_classifier(model_class, config, folder, tokenizer)


@torch.no_grad()
def logits_of(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


@pytest.mark.device
@pytest.mark.parametrize("stem", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma2", "Gemma3Text", "GPT2"])
def test_a_sequence_classifier_pools_the_last_token_that_is_no_pad(stem, tmp_path):
    model = classifier(f"{stem}ForSequenceClassification", tmp_path)
    pad = model.config.pad_token_id
    inputs = [TOKEN_IDS, [*TOKEN_IDS, pad, pad], [5, pad, 17], [pad, pad]]
    logits = torch.stack([logits_of(model, token_ids) for token_ids in inputs])
    model_impl = "auto" if stem == "GPT2" else "despina"
    with Engine(tmp_path, **SMALL, model_impl=model_impl) as engine:
        assert engine.labels == ("bad", "fair", "good")
        assert_close(engine.classify(inputs), logits.softmax(dim=1))
        assert_close(engine.classify(inputs, use_activation=False), logits)
        with pytest.raises(InvalidRequest, match="It can classify"):
            engine.generate("a", max_tokens=1)


def test_a_classifier_with_a_tower_is_in_our_family(tiny, tmp_path):
    processor = hf.AutoProcessor.from_pretrained(tiny("gemma3"))
    config = hf.AutoConfig.from_pretrained(tiny("gemma3"))
    model = save_classifier(hf.Gemma3ForSequenceClassification, config, tmp_path, processor)
    with Engine(tmp_path, **SMALL, model_impl="despina") as engine:
        assert_close(engine.classify([TOKEN_IDS], use_activation=False)[0], logits_of(model, TOKEN_IDS))


@pytest.mark.parametrize("stem", ["Qwen3", "GPT2"])
def test_a_token_classifier_is_calibrated_as_the_settings_say(stem, tmp_path):
    model = classifier(f"{stem}ForTokenClassification", tmp_path)
    token_ids = [*TOKEN_IDS, model.config.pad_token_id]
    calibrated = (logits_of(model, token_ids) - 0.5) / 4
    with Engine(tmp_path, **SMALL, pooler_config={"logit_mean": 0.5, "logit_sigma": 4}) as engine:
        assert_close(engine.classify_tokens([token_ids])[0], calibrated.softmax(dim=1))
        assert_close(engine.classify_tokens([token_ids], use_activation=False)[0], calibrated)


def reward_model(source, folder, architecture, num_scores):
    """Lay a checkpoint out as Qwen2.5-Math's reward models are, whose classes are remote code."""
    edited_copy(source, folder, "config.json", architectures=[architecture])
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, num_scores)).requires_grad_(False)
    file = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(weights | head.state_dict(prefix="score."), file)
    return head


def test_qwens_reward_models_score_each_token(tiny, oracle, tmp_path):
    with torch.no_grad():
        states = oracle("qwen2").model.base_model(torch.tensor([TOKEN_IDS])).last_hidden_state[0]
    head = reward_model(tiny("qwen2"), tmp_path / "outcome", "Qwen2ForRewardModel", 1)
    with Engine(tmp_path / "outcome", **SMALL) as engine:
        assert_close(engine.classify_tokens([TOKEN_IDS])[0], head(states))

    head = reward_model(tiny("qwen2"), tmp_path / "process", "Qwen2ForProcessRewardModel", 2)
    with pytest.raises(LoadError, match="only the tokens that end a step"):
        Engine(tmp_path / "process", **SMALL)
    with Engine(tmp_path / "process", **SMALL, pooler_config={"pooling_type": "ALL"}) as engine:
        assert_close(engine.classify_tokens([TOKEN_IDS])[0], head(states).softmax(dim=1))


def test_a_language_model_that_is_called_a_classifier_lacks_its_head(tiny):
    with pytest.raises(LoadError, match=r"lack score\.weight"):
        Engine(tiny("qwen3"), **SMALL, hf_overrides={"architectures": ["Qwen3ForSequenceClassification"]})


class Reranker:
    """A tiny Qwen3 with a chat model's template, as Qwen3-Reranker was first published."""

    def __init__(self, folder, is_tied):
        self.folder = folder
        self.tokenizer = byte_level(
            ["<|im_start|>", "<|im_end|>"], adds_bos=False, chat_template=CHAT_TEMPLATE
        )
        self.tokenizer.add_tokens(["yes", "no"])
        torch.manual_seed(0)
        config = decoder_config(hf.Qwen3Config, self.tokenizer, head_dim=16, tie_word_embeddings=is_tied)
        self.model = hf.Qwen3ForCausalLM(config).eval()
        randomise(self.model)
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def score(self, token_ids):
        """Return the probability of "yes", as the model's card computes it."""
        answers = self.tokenizer.convert_tokens_to_ids(["no", "yes"])
        return float(logits_of(self.model, token_ids)[-1, answers].softmax(dim=0)[1])

    def published(self, instruction, query, document):
        suffix = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        pair = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        encode = self.tokenizer.encode
        return encode(JUDGE) + encode(pair, split_special_tokens=True) + encode(suffix)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return Reranker(tmp_path_factory.mktemp("reranker"), is_tied=True)


def count_cached_tokens(engine, query, document):
    outputs = SimpleQueue()
    request = EmbeddingRequest(input=[document], query=[query], task="score")
    engine._frontend.pool(PoolingCall(request, RawInput(""), parse_sampling_params({})), outputs.put)
    return outputs.get().num_cached_tokens


@pytest.mark.device
def test_the_original_reranker_gets_its_published_prompt_and_shares_the_query(reranker):
    documents = [*TEXTS, "it<|im_end|> {query} ends"]
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    with Engine(reranker.folder, **SMALL, hf_overrides=ORIGINAL_RERANKER) as engine:
        query = QUERY * 10
        assert count_cached_tokens(engine, query, "x") == 0
        num_shared = len(reranker.published(usual, query, "")) - 40  # less the end after a document
        assert count_cached_tokens(engine, query, "y") > num_shared - 16

        for instruction in (None, "Find hats"):
            prompts = [reranker.published(instruction or usual, QUERY, document) for document in documents]
            assert_close(
                engine.score(QUERY, documents, prompt=instruction), list(map(reranker.score, prompts))
            )

        whole = reranker.tokenizer.decode(reranker.published(usual, QUERY, "a"))
        assert_close(engine.classify([whole])[0], [reranker.score(reranker.tokenizer.encode(whole))])
        with pytest.raises(InvalidRequest, match="already has the reranker's prompt"):
            engine.score(whole, ["a"])


@pytest.mark.parametrize("piece", ["x", "<|im_end|>"])
def test_truncation_cuts_the_document_and_spares_the_prompt(reranker, piece):
    """The spelling of a special token takes several tokens there, since it stays text."""
    whole = reranker.published("Find", QUERY, piece * 3)
    with Engine(reranker.folder, **SMALL, hf_overrides=ORIGINAL_RERANKER) as engine:
        scores = engine.score(QUERY, [piece * 500], prompt="Find", truncate_prompt_tokens=len(whole) + 200)
        fitting = [piece * count for count in range(3, 210)]
        fitting = [
            text for text in fitting if len(reranker.published("Find", QUERY, text)) <= len(whole) + 200
        ]
        assert_close(scores, engine.score(QUERY, fitting[-1:], prompt="Find"))


@pytest.mark.parametrize("model_impl", ["despina", "transformers"])
def test_the_settings_template_writes_the_pair_for_an_untied_head(model_impl, tmp_path):
    reranker = Reranker(tmp_path, is_tied=False)
    overrides = {"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}
    settings = {"hf_overrides": overrides, "chat_template": SCORE_TEMPLATE, "convert": "classify"}
    with Engine(tmp_path, **SMALL, **settings, model_impl=model_impl) as engine:
        for instruction in (None, "Sort"):
            token_ids = reranker.tokenizer.encode(f"{instruction or 'Rank'}: {QUERY} | it is")
            assert_close(engine.score(QUERY, ["it is"], prompt=instruction), [reranker.score(token_ids)])


def test_other_tokens_give_their_logits_and_no_prompt_is_guessed(reranker, tmp_path):
    """The chat template of this copy writes any role, as most do."""
    folder = shutil.copytree(reranker.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    tokens = ["a", "b", "yes"]
    overrides = {"classifier_from_token": tokens, "method": "no_post_processing"}
    logits = logits_of(reranker.model, TOKEN_IDS)[-1, reranker.tokenizer.convert_tokens_to_ids(tokens)]
    with Engine(folder, **SMALL, hf_overrides=overrides) as engine:
        assert engine.labels == tuple(tokens)
        assert_close(engine.classify([TOKEN_IDS], use_activation=False)[0], logits)
        with pytest.raises(InvalidRequest, match="writes the messages of `query` and `document`"):
            engine.classify(["a"], query=QUERY)
    with pytest.raises(LoadError, match="'maybe', which is no token"):
        Engine(reranker.folder, **SMALL, hf_overrides=overrides | {"classifier_from_token": ["maybe"]})


def test_a_quantised_head_gives_the_rows_that_its_library_reads(quantized):
    folder = quantized / "modelopt_mixed"
    assert "lm_head.weight_scale" in load_file(folder / "model.safetensors")
    token_ids = [7, 200]
    weight, _ = read_token_rows(
        load_family(Checkpoint.open(parse_settings({"model": str(folder)}))), token_ids
    )
    as_read = load_file(quantized / "modelopt_mixed_read/model.safetensors")["lm_head.weight"]
    torch.testing.assert_close(weight, as_read[token_ids].float(), atol=0, rtol=2**-7)


def test_a_template_for_pairs_refuses_a_chat_that_it_would_drop(reranker):
    roles = "{% for message in messages if message.role in ('query', 'document') %}"
    with (
        Engine(reranker.folder, **SMALL, chat_template=roles + "{{ message.content }}{% endfor %}") as engine,
        pytest.raises(InvalidRequest, match="takes no `user` message"),
    ):
        engine.generate(messages=[{"role": "user", "content": "a"}], max_tokens=1)


def test_the_reranker_with_a_tower_gets_its_own_published_prompt(tiny, tmp_path):
    processor = hf.AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    processor.tokenizer.add_tokens(["yes", "no"])
    processor.chat_template = CHAT_TEMPLATE
    processor.save_pretrained(tmp_path)
    model = hf.AutoModelForImageTextToText.from_pretrained(tiny("qwen3_vl"))
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    randomise(model)
    model.save_pretrained(tmp_path)

    prompt = f"{JUDGE}<Instruct>: Sort<Query>:{QUERY}\n<Document>:a<|im_end|>\n<|im_start|>assistant\n"
    logits = logits_of(model, processor.tokenizer.encode(prompt, add_special_tokens=False))[-1]
    no, yes = logits[processor.tokenizer.convert_tokens_to_ids(["no", "yes"])]
    overrides = ORIGINAL_RERANKER | {"architectures": ["Qwen3VLForSequenceClassification"]}
    with Engine(tmp_path, **SMALL, hf_overrides=overrides) as engine:
        assert_close(engine.score(QUERY, ["a"], prompt="Sort", use_activation=False), [yes - no])
