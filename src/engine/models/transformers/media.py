"""Vision and audio models in transformers' code, whose embeddings replace placeholder tokens."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from inspect import signature
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from despina.engine.layers.tower import Encoder
from despina.engine.models.media_family import MediaFamily, VisionFamily
from despina.engine.models.processed_media import FRAME_OPTIONS, Options, PlacedMedia, ProcessedMedia
from despina.engine.models.transformers.deepstack import deepstack_layers
from despina.engine.models.transformers.family import HfFamily
from despina.engine.models.transformers.junctions import Junctions
from despina.engine.models.transformers.lookahead import Lookahead
from despina.engine.models.transformers.media_rules import MediaRules
from despina.engine.models.transformers.spec import HfSpec
from despina.engine.models.video import VideoInput, video_metadata
from despina.engine.ops.interface import Ops
from despina.engine.request import Prompt
from despina.engine.tokenization.tokenizer import Tokenizer
from despina.errors import InvalidRequest, describe
from despina.multimodal.video import VideoInfo

_TEXTS = ("One ", " two ", " three")  # around the placeholders, in the check of the processor
_NOT_INPUTS = ("labels", "video_metadata")
_VIDEO_OPTIONS = {"return_metadata": True}  # Muse's processors need it for timestamps, and do not ask
# The runner takes uint8 for raw pixels, and NumPy has no bfloat16.
_WIDER = {torch.uint8: torch.int32, torch.bfloat16: torch.float32}
_SAMPLE_SIZES = ((64, 64), (150, 70))
_LARGE_SIZES = ((4096, 4096), (2560, 1920), (3072, 1024))  # a grid of tiles may fit a wide image better


class SamplePrompt(NamedTuple):
    """A short text with images, as we build it and as the model's processor does."""

    prompt: Prompt  # without the text's last token
    last_id: int
    inputs: dict[str, np.ndarray]  # the processor's, for the whole text


class HfMediaFamily(HfFamily, MediaFamily):
    """A model whose own tower encodes its media, with whatever inputs its processor makes."""

    gives_positions: ClassVar[bool] = False  # its prompts get their M-RoPE from the model's own code

    @property
    def media_token_id(self) -> int:
        return int(getattr(self.config, f"{self.modality}_token_id"))

    @property
    def media_token_ids(self) -> list[int]:
        """The placeholder tokens of all the kinds of media that the model takes."""
        token_ids = []
        for modality in [*self.modalities, "video"]:
            token_id = getattr(self.config, f"{modality}_token_id", None)
            if token_id is not None:
                token_ids.append(token_id)
        return token_ids

    @property
    def lookahead(self) -> Lookahead:
        """Where an item's tokens see each other."""
        return Lookahead.NOWHERE

    def decoder_spec(self) -> HfSpec:
        num_deepstack = len(deepstack_layers(self.config))
        return replace(super().decoder_spec(), num_deepstack=num_deepstack)

    def handles(self, name: str, value: Any, input_ids: torch.Tensor) -> bool:
        """Return whether the engine does what the language model's argument `name` asks for one item."""
        return False

    def tower_spec(self) -> None:
        return None

    def build_encoder(self, ops: Ops) -> Encoder:
        raise NotImplementedError("the tower comes with the model")

    def convert_weight(self, name: str, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        return [(name, weight)]

    def samples(self) -> list[Any]:
        """Return two small items of different shapes, decoded."""
        raise NotImplementedError

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        raise NotImplementedError

    def process(self, media: Any, options: Options) -> ProcessedMedia:
        text = self._shortest_text
        output = self.run_processor(text, [media], add_special_tokens=False)
        return self.without_marks(self.from_output(output), text, self.placeholder)

    def without_marks(self, item: ProcessedMedia, text: str, placeholder: str) -> ProcessedMedia:
        """Keep only the tokens that replace `placeholder`, of an item that was processed in `text`."""
        tokenizer = self.processor.tokenizer
        before, _, after = text.partition(placeholder)
        start = len(tokenizer.tokenize(before))
        end = len(item.token_ids) - len(tokenizer.tokenize(after))
        if self._opens_text(item.token_ids[0]):  # some processors insist on it
            start += 1
        offsets = item.embedding_offsets - start
        return replace(item, token_ids=item.token_ids[start:end], embedding_offsets=offsets)

    @cached_property
    def _shortest_text(self) -> str:
        """The lone placeholder, or with its marks if the processor refuses it without them."""
        if self._marked_placeholder != self.placeholder:
            try:
                self.run_processor(self.placeholder, self.samples()[:1], add_special_tokens=False)
            except ValueError:
                return self._marked_placeholder
        return self.placeholder

    @property
    def _marked_placeholder(self) -> str:
        return self.placeholders(1).strip()

    def _opens_text(self, token_id: int) -> bool:
        tokenizer = self.processor.tokenizer
        return token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)

    @cached_property
    def _opening_ids(self) -> list[int] | None:
        """What the processor puts before a text, if that is not what its tokenizer puts there."""
        text = _TEXTS[0] + self._marked_placeholder
        with suppress(Exception):  # `max_items` reports that, if media are served
            first_id = int(self.run_processor(text, self.samples()[:1])["input_ids"][0][0])
            tokenizers_first_id = self.processor.tokenizer(text)["input_ids"][0]
            if first_id != tokenizers_first_id:
                return [first_id] if self._opens_text(first_id) else []
        return None

    def tokenize(self, text: str, tokenizer: Tokenizer) -> list[int]:
        if self.placeholder not in text or self._opening_ids is None:
            return super().tokenize(text, tokenizer)
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        if token_ids[:1] == self._opening_ids:
            return token_ids
        return self._opening_ids + token_ids

    def from_output(self, output: Any) -> ProcessedMedia:
        """Keep all that the processor has made of one item, since the model will get it back."""
        inputs = {}
        for name, value in output.items():
            if name in _NOT_INPUTS:
                continue
            tensor = torch.as_tensor(value)
            dtype = _WIDER.get(tensor.dtype, tensor.dtype)
            inputs[name] = tensor.to(dtype).numpy()
        token_ids = inputs["input_ids"][0]
        is_media = np.isin(token_ids, self.media_token_ids)
        offsets = np.flatnonzero(is_media)
        if not len(offsets):
            raise ValueError("it makes no placeholder token of it; it may be too short")
        return ProcessedMedia(token_ids.tolist(), offsets, inputs)

    @cached_property
    def _in_template(self) -> tuple[str | None, str]:
        return self.in_template(self.modality, self.placeholder)

    def in_template(self, modality: str, placeholder: str) -> tuple[str | None, str]:
        """Return what the chat template writes before a user's text, and what an item adds to that."""
        text = _TEXTS[0].strip()
        openings = []
        for items in ([], [{"type": modality}]):
            message = {"role": "user", "content": [*items, {"type": "text", "text": text}]}
            with suppress(Exception):  # it may have no template
                rendered = self.processor.apply_chat_template([message], tokenize=False)
                openings.append(rendered.rpartition(text)[0])
        if len(openings) == 2 and openings[1].startswith(openings[0]):
            added = openings[1].removeprefix(openings[0])
            if added.count(placeholder) == 1:
                return openings[0], added
        return None, placeholder

    @property
    def user_prefix(self) -> str | None:  # type: ignore[override]
        """Only where an item has a mark before it, which a text without items lacks."""
        opening, item = self._in_template
        return None if item.startswith(self.placeholder) else opening

    def placeholders(self, count: int) -> str:
        _, item = self._in_template
        return item * count

    @cached_property
    def _junctions(self) -> Junctions:
        return Junctions(self.processor.tokenizer)

    def assemble(self, token_ids: list[int], placed: list[PlacedMedia]) -> Prompt:
        if not placed:
            return super().assemble(token_ids, placed)
        token_ids, placed = self._junctions.join(token_ids, placed)
        prompt = super().assemble(token_ids, placed)
        return self._with_rules(prompt, placed)

    def _with_rules(self, prompt: Prompt, placed: list[PlacedMedia]) -> Prompt:
        """Add how the language model reads the prompt's media, where they do more than replace tokens."""
        return prompt

    @cached_property
    def max_items(self) -> int | None:  # type: ignore[override]
        """The most items that one prompt may have, or None for no limit.

        We process and cache each item alone. If the processor gives other tokens for several items together,
        a prompt may have only one.
        """
        try:
            expands_one = self._expands_in_place(self.samples()[:1])
        except Exception as error:
            raise self.refusal(f"its processor fails on a sample: {describe(error)}") from error
        if not expands_one:
            raise self.refusal(f"its processor does more to a text than to expand {self.placeholder}")
        try:
            takes_several = self._takes_several()
        except Exception:
            return 1
        return None if takes_several else 1

    def _takes_several(self) -> bool:
        return self._expands_in_place(self.samples())

    def _expands_in_place(self, items: list[Any]) -> bool:
        """Return whether the processor expands each placeholder in a text as it does a lone one."""
        expected, _ = self._expand(items)
        output = self.run_processor(self._sample_text(items), items)
        return output["input_ids"][0].tolist() == expected

    def _sample_text(self, items: list[Any]) -> str:
        return self._marked_placeholder.join(_TEXTS[: len(items) + 1])

    def _expand(self, items: list[Any]) -> tuple[list[int], list[PlacedMedia]]:
        """Expand the sample text's placeholders one by one, as for a request."""
        tokenizer = self.processor.tokenizer
        placeholder_id = tokenizer.convert_tokens_to_ids(self.placeholder)
        text_ids = tokenizer(self._sample_text(items), add_special_tokens=self._opening_ids is None).input_ids
        token_ids = list(self._opening_ids or ())
        placed: list[PlacedMedia] = []
        for token_id in text_ids:
            if token_id != placeholder_id:
                token_ids.append(token_id)
                continue
            media = self.process(items[len(placed)], {})
            placed.append(PlacedMedia(b"sample %d" % len(placed), len(token_ids), media))
            token_ids += media.token_ids
        return self._junctions.join(token_ids, placed)


class HfVisionFamily(HfMediaFamily, VisionFamily):
    """A model in transformers' code that takes images, and video if its processor does."""

    gives_positions = True

    @cached_property
    def video(self) -> VideoInput | None:
        for name in ("video_processor", "video_token"):
            if not getattr(self.processor, name, None):
                return None
        return _HfVideo(self) if "image" in self.modalities else None

    def samples(self) -> list[Any]:
        """Return two images of noise. In a blank one, patches that change places would go unseen."""
        generator = np.random.default_rng(0)
        shapes = [(height, width, 3) for width, height in _SAMPLE_SIZES]
        return [Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]

    @property
    def placeholder(self) -> str:
        """Qianfan-OCR's processor reads one token in a text, and writes another for the embeddings."""
        return str(getattr(self.processor, "image_placeholder_token", super().placeholder))

    @cached_property
    def rules(self) -> MediaRules:
        return MediaRules(self, self._sample_inputs(self.samples()[:1]))

    @property
    def lookahead(self) -> Lookahead:
        return self.rules.lookahead

    def _with_rules(self, prompt: Prompt, placed: list[PlacedMedia]) -> Prompt:
        return self.rules.apply(prompt, placed)

    def sample_prompt(self) -> SamplePrompt:
        items = self.samples()[: self.max_items]
        token_ids, placed = self._expand(items)
        prompt = self.assemble(token_ids[:-1], placed)
        inputs = self.from_output(self._sample_inputs(items)).inputs
        return SamplePrompt(prompt, token_ids[-1], inputs)

    def _sample_inputs(self, items: list[Any]) -> Any:
        output = self.run_processor(self._sample_text(items), items)
        return {name: value for name, value in output.items() if name not in _NOT_INPUTS}

    def _takes_several(self) -> bool:
        """Where an image's tokens also see those of later images, no one range of keys describes that."""
        rules = self.rules  # which are then ready for the first request
        return super()._takes_several() and rules.hold_for(self._sample_inputs(self.samples()))

    def run_processor(self, text: str, items: list[Any], **options: Any) -> Any:
        return self.processor(text=[text], images=[items], return_tensors="pt", **options)

    def largest_item(self, defaults: Options) -> ProcessedMedia:
        images = (Image.new("RGB", size) for size in _LARGE_SIZES)
        items = (self.process(image, {}) for image in images)
        return max(items, key=lambda item: len(item.token_ids))


class _HfVideo(VideoInput):
    family: HfVisionFamily

    def placeholders(self, count: int) -> str:
        opening, item = self.family.in_template("video", self.placeholder)
        if opening is None:  # the chat template knows no video, so it gets an image's marks
            return super().placeholders(count)
        return item * count

    def frame_indices(self, metadata: Any, options: Options) -> list[int]:
        """A sampler that works by `fps` keeps its own limits, and `num_frames` then thins its frames out."""
        if self._samples_by_rate(options):
            at_rate = self._sample(metadata, {"fps": options.get("fps")})
            return _thinned(at_rate, options.get("num_frames"))
        return self._sample(metadata, self.sampling(metadata, options))

    def _samples_by_rate(self, options: Options) -> bool:
        if "num_frames" not in signature(self.processor.sample_frames).parameters:
            return True
        if "num_frames" in options and "fps" not in options:
            return False
        usual_sampler = transformers.BaseVideoProcessor.sample_frames
        return bool(self.processor.fps) and type(self.processor).sample_frames is not usual_sampler

    def _sample(self, metadata: Any, amount: Options) -> list[int]:
        """Run the sampler with the processor's other settings, as transformers does. Muse's need those."""
        names = signature(self.processor.sample_frames).parameters.keys() - FRAME_OPTIONS.keys()
        settings = {name: value for name in names if (value := getattr(self.processor, name, None))}
        indices = self.processor.sample_frames(metadata, **settings, **amount)
        last = metadata.total_num_frames - 1
        return [min(int(index), last) for index in indices]

    def process(self, frames: np.ndarray, metadata: Any, options: Options) -> ProcessedMedia:
        if not self._expands_in_place:
            raise InvalidRequest(
                f"this model's processor does more to a text than to expand {self.placeholder}"
            )
        # A processor may tell frames from images by their marks.
        text = self.placeholder if self.replaces_marks else self.placeholders(1).strip()
        output = self.run_processor(frames, metadata, text, **_VIDEO_OPTIONS)
        return self.family.without_marks(self.family.from_output(output), text, self.placeholder)

    @cached_property
    def replaces_marks(self) -> bool:  # type: ignore[override]
        """Whether the processor drops the marks around a placeholder, as Qwen3-VL's does."""
        marked = self.placeholders(1).strip()
        with suppress(Exception):  # `process` reports that, as the request's error
            return marked != self.placeholder and self._expanded(marked) == self._expanded(self.placeholder)
        return False

    @cached_property
    def _expands_in_place(self) -> bool:
        """Whether the processor expands a placeholder in a text as it does a lone one, but for spaces."""
        before, after, _ = _TEXTS
        expected = before + self._expanded(self.placeholder) + after
        actual = self._expanded(before + self.placeholder + after)
        return _without_spaces(actual) == _without_spaces(expected)

    @cached_property
    def takes_several(self) -> bool:  # type: ignore[override]
        """Whether the processor expands a second video as it does the first. MiniCPM-V's numbers them."""
        text = self.placeholders(1).strip() + _TEXTS[1]
        with suppress(Exception):  # it may refuse a second one
            together = self._expanded(text * 2, count=2)
            return _without_spaces(together) == _without_spaces(self._expanded(text) * 2)
        return False

    def _expanded(self, text: str, count: int = 1) -> str:
        """Return what the processor makes of `text` with `count` small videos."""
        frames = np.zeros((4, 64, 64, 3), np.uint8)
        info = VideoInfo(num_frames=4, fps=Fraction(1), width=64, height=64)
        metadata = video_metadata(info)
        metadata.frames_indices = [0, 1, 2, 3]
        token_ids = self.run_processor(frames, metadata, text, count, **_VIDEO_OPTIONS)["input_ids"][0]
        return self.family.processor.tokenizer.decode(token_ids)


def _thinned(indices: list[int], limit: int | None) -> list[int]:
    """Keep at most `limit` of the frames, evenly spaced."""
    count = min(len(indices), limit or len(indices))
    places = np.linspace(0, len(indices) - 1, count).round().astype(int)
    return [indices[place] for place in places]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
