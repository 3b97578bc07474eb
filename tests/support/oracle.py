"""What transformers makes of a request, in float32 on the CPU."""

import io
from dataclasses import dataclass, field

import torch
import transformers as hf
from PIL import Image

from tests.support.footage import read_by_transformers
from tests.support.sound import RATE, samples_of


@dataclass
class Case:
    text: str
    images: tuple = ()
    is_bare: bool = False  # a question, which the chat template wraps
    options: dict = field(default_factory=dict)  # mm_processor_kwargs
    audio: tuple = ()  # 16 kHz WAV files
    language: str | None = None
    task: str | None = None
    videos: tuple = ()

    @property
    def sampling(self):
        return {"mm_processor_kwargs": self.options, "language": self.language, "task": self.task}

    @property
    def request(self):
        """As arguments for the library."""
        return {
            "text": self.text,
            "images": self.images,
            "audio": self.audio,
            "videos": self.videos,
            **self.sampling,
        }


@dataclass
class Expected:
    prompt_ids: list
    token_ids: list
    logprobs: torch.Tensor  # [tokens, vocabulary]
    text: str


class Oracle:
    def __init__(self, source):
        self.kind = (config := hf.AutoConfig.from_pretrained(source)).model_type
        self.model_class = getattr(hf, config.architectures[0])
        if self.model_class is hf.MistralForCausalLM:  # `layer_types` make it a Ministral
            self.model_class = hf.AutoModelForCausalLM
        self.load_model(source)
        self.model = getattr(self.model, "thinker", self.model)
        self.processor = self.load_processor(source, config)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self._answers = {}

    def load_processor(self, source, config):
        has_media = hasattr(config, "text_config") or self.kind == "whisper"
        return (hf.AutoProcessor if has_media else hf.AutoTokenizer).from_pretrained(source)

    def load_model(self, source):
        """Load the model, and return the names of the weights that its files lack."""
        attention = "sdpa" if isinstance(source, str) else "eager"  # only the slower one applies soft caps
        self.model, report = self.model_class.from_pretrained(
            source, dtype=torch.float32, attn_implementation=attention, output_loading_info=True
        )
        if self.kind == "mllama":  # Meta's code takes these layers' inputs, and transformers 5 their outputs
            tower = self.model.model.vision_model
            tower.intermediate_layers_indices = [index - 1 for index in tower.intermediate_layers_indices]
        return report["missing_keys"]

    def inputs(self, case):
        text, options = case.text, dict(case.options)
        kind = self.kind
        if "max_pixels" in options:  # transformers now calls these areas edges
            options = {
                "size": {"shortest_edge": options["min_pixels"], "longest_edge": options["max_pixels"]}
            }
        if case.is_bare and self.processor.chat_template:
            media = [{"type": "image"}] * len(case.images) + [{"type": "audio"}] * len(case.audio)
            content = [*media, {"type": "text", "text": text}]
            text = self.processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        if has_bos or (kind == "mllama" and case.images):  # Mllama's processor writes BOS itself
            options["add_special_tokens"] = False
        images = [Image.open(io.BytesIO(data)).convert("RGB") for data in case.images]
        if case.videos:
            sampling = {name: options.pop(name) for name in ("fps", "num_frames") if name in options}
            if kind in ("muse_glimmer", "muse_spark"):  # whose samplers have no default for this
                sampling["temporal_patch_size"] = self.processor.video_processor.temporal_patch_size
            read = [
                read_by_transformers(one, self.processor.video_processor, **sampling) for one in case.videos
            ]
            options |= {"videos": [frames for frames, _ in read], "video_metadata": [one for _, one in read]}
            options |= {"images": [images]} if images else {}
            options |= {"do_sample_frames": False, "return_metadata": True}
            inputs = self.processor(text=[text], return_tensors="pt", **options)
            inputs.pop("video_metadata", None)
            return inputs
        if case.audio:
            options |= {"images": [images]} if images else {}
            clips = [samples_of(clip) for clip in case.audio]
            return self.processor(text=text, audio=clips, sampling_rate=RATE, return_tensors="pt", **options)
        if not case.images:
            ids = self.tokenizer(text, add_special_tokens=not has_bos)["input_ids"]
            if kind == "paligemma":  # its processor takes no bare text, and turns the tokenizer's BOS off
                ids = torch.tensor([[self.tokenizer.bos_token_id, *ids]])
                return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": 0 * ids}
            return {
                "input_ids": torch.tensor([ids]),
                "attention_mask": torch.ones(1, len(ids), dtype=torch.long),
            }
        if kind == "got_ocr2":  # its processor writes the whole prompt, from options
            choices = {"multi_page": len(images) > 1, "format": "format" in case.text}
            return self.processor(images, return_tensors="pt", **choices)
        inputs = self.processor(text=text, images=[images], return_tensors="pt", **options)
        if kind == "llama4":  # its processor gives bfloat16
            inputs["pixel_values"] = inputs["pixel_values"].float()
        return {name: value for name, value in inputs.items() if name != "labels"}

    def answer(self, case, max_tokens, ignore_eos=True):
        key = (repr(case), max_tokens, ignore_eos)
        if key not in self._answers:
            self._answers[key] = self.generate(
                case, max_tokens, **({"eos_token_id": None} if ignore_eos else {})
            )
        return self._answers[key]

    def score(self, case, token_ids):
        """The log-probabilities along tokens that were chosen elsewhere."""
        forced = iter(token_ids)
        options = {"eos_token_id": None, "prefix_allowed_tokens_fn": lambda *_: [next(forced)]}
        return self.generate(case, len(token_ids), **options)

    def whisper_inputs(self, case):
        """Whisper's own `generate` chooses the prompt. The plain one decodes, since it returns logits."""
        (clip,) = case.audio
        features = self.processor(samples_of(clip), sampling_rate=RATE, return_tensors="pt").input_features
        if "<|startoftranscript|>" in case.text:
            prompt_ids = self.tokenizer(case.text, add_special_tokens=False, return_tensors="pt").input_ids
        else:
            context = self.tokenizer.get_prompt_ids(case.text, return_tensors="pt") if case.text else None
            choices = {"language": case.language, "task": case.task or "transcribe", "prompt_ids": context}
            prompt_ids = self.model.generate(
                features, max_new_tokens=1, force_unique_generate_call=True, **choices
            )[:, :-1]
        return {"input_features": features, "decoder_input_ids": prompt_ids}

    def generate(self, case, max_tokens, **options):
        inputs = self.whisper_inputs(case) if self.kind == "whisper" else self.inputs(case)
        if self.kind == "gemma4_unified":  # only with this cache does transformers give it Google's masks
            options["cache_implementation"] = "static"
        output = hf.GenerationMixin.generate(
            self.model,
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        prompt_ids = inputs["decoder_input_ids" if self.kind == "whisper" else "input_ids"][0].tolist()
        token_ids = output.sequences[0, len(prompt_ids) :].tolist()
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        return Expected(prompt_ids, token_ids, torch.cat(output.logits).log_softmax(dim=-1), text)


def assert_matches(token_ids, logprobs, expected, tolerance=1e-3):
    """`logprobs` maps, for each step, some token ids to their log-probabilities."""
    assert token_ids == expected.token_ids
    for step, (actual, wanted) in enumerate(zip(logprobs, expected.logprobs, strict=True)):
        assert token_ids[step] in actual
        worst = max(abs(logprob - wanted[token_id].item()) for token_id, logprob in actual.items())
        assert worst < tolerance, f"step {step}"


def logprob_errors(answer, expected):
    """Each step's largest error, among the log-probabilities that `answer` lists."""
    steps = zip(answer.logprobs, expected.logprobs, strict=True)
    return torch.stack([(torch.tensor([*own.values()]) - row[[*own]]).abs().max() for own, row in steps])


def assert_output_matches(output, expected, tolerance=1e-3):
    assert output.num_input_tokens == len(expected.prompt_ids)
    logprobs = [{token_id: entry.logprob for token_id, entry in step.items()} for step in output.logprobs]
    assert_matches(output.token_ids, logprobs, expected, tolerance)
