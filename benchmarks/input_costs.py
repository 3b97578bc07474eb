"""What input costs ahead of the engine: past each limit, and at ten times its usual size.

Each case runs in a fresh child process, with the default settings. Times are CPU seconds, and memory is the
rise in the peak resident size; both include the decoder's process. Linux only. No weights are loaded.
"""

import argparse
import base64
import io
import itertools
import json
import multiprocessing
import re
import resource
import struct
import sys
import threading
import time
import wave
import zlib
from functools import partial
from pathlib import Path

import av
import numpy as np
import psutil
import torch
from PIL import Image

from despina import InvalidRequest
from despina.engine.config.checkpoint import Checkpoint
from despina.engine.config.parsing import read_parameters
from despina.engine.config.settings import parse_settings
from despina.engine.frontend.prompt_builders import prompt_builder
from despina.engine.inputs.media_decoder import MediaReader
from despina.engine.inputs.raw_input import RawInput
from despina.engine.inputs.sampling_params import parse_sampling_params
from despina.engine.models.registry import load_family

MIB = 1 << 20
NO_LENGTH = "2 h 1 s, not stated: "
MEMORY_CAP = 512 * MIB  # for a refusal, on top of the process and the request
CAT = Path(__file__).parents[1] / "samples/media/cat.jpg"


def status(key, process="self"):
    return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024


def ask(builder, raw_input, parameters=b"{}", context_length=8192):
    limits = builder.settings.max_parameter_bytes, builder.settings.max_parameter_depth
    params = parse_sampling_params(read_parameters(parameters, "sampling_parameters", *limits))
    for part in builder.build(raw_input, params, context_length):
        builder.limits.check_prompt(part.prompt, context_length)


def measure(work, cap=None):
    """Seconds, bytes, and the refusal if there is one."""

    def child():
        decoder = work.args[0].decoder
        reader = MediaReader(decoder, work.args[0].settings, threading.Event())
        reader.call("next_window")  # starts its server and a worker, as a load does
        server, worker = psutil.Process().children(recursive=True)
        processes = (psutil.Process(), server, worker)
        for process in processes if cap else ():
            process.rlimit(resource.RLIMIT_DATA, (status("VmData", process.pid) + cap,) * 2)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident, refusal = sum(status("VmRSS", process.pid) for process in processes), None
        started = time.process_time() + decoder.cpu_seconds
        try:
            work()
        except InvalidRequest as error:
            refusal = str(error)
        seconds = time.process_time() + decoder.cpu_seconds - started
        # A worker that has refused a file is gone, so there only the cap speaks for it.
        peak = sum(status("VmHWM", process.pid) for process in processes[: 2 if refusal else 3])
        theirs.send((seconds, max(0, peak - resident), refusal))

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    theirs.close()
    process.join()
    return ours.recv()


def photo(width, height):
    buffer = io.BytesIO()
    Image.open(CAT).resize((width, height)).save(buffer, "JPEG")
    return buffer.getvalue()


def blank_png(width, height):
    """A whole file, made without the memory that it takes to decode."""
    packer, row = zlib.compressobj(1), bytes(1 + -(-width // 8))
    pixels = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def noise(seconds, rate):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 1, rate, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).bytes(seconds * rate))
    return buffer.getvalue()


def silence(seconds, container, codec, codec_options=None, **options):
    """One packet, over and over: encoding hours would take minutes."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=48000, layout="mono", bit_rate=32000, options=codec_options)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), "s16", "mono")
        frame.sample_rate = 48000
        sample, size = [*stream.encode(frame), *stream.encode(None)][0], stream.codec_context.frame_size
        for start in range(0, seconds * 48000, size):
            packet = av.Packet(bytes(sample))
            packet.stream, packet.time_base, packet.duration = stream, sample.time_base, size
            packet.pts = packet.dts = start
            file.mux(packet)
    return buffer.getvalue()


def webm_of_shortest_frames(seconds):
    """A live WebM of silence, with 400 packets in a second.

    FFmpeg writes the header. The clusters are written here, since it takes ten seconds to mux two hours.
    """
    cluster_id = b"\x1f\x43\xb6\x75"
    sample = silence(1, "webm", "libopus", {"frame_duration": "2.5"}, live="1")
    header, _, _ = sample.partition(cluster_id)
    blocks = b""
    for index in range(400):
        milliseconds = int(2.5 * index + 0.5)
        # A block's id, size and track; its time in the cluster; the keyframe flag, and a packet of Opus.
        blocks += b"\xa3\x87\x81" + struct.pack(">H", milliseconds) + b"\x80\xa0\xff\xfe"
    clusters = []
    for second in range(seconds):
        body = b"\xe7\x84" + struct.pack(">I", 1000 * second) + blocks  # it starts with its time
        clusters.append(cluster_id + struct.pack(">H", 0x4000 | len(body)) + body)
    return header + b"".join(clusters)


def footage(seconds, size, fps=30):
    """H.264 of a photo that slides, with a keyframe every 2 s. Those 2 s are encoded once, and repeated."""
    pixels, buffer = np.asarray(Image.open(CAT).resize(size)), io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=fps, options={"crf": "30", "preset": "veryfast"})
        (stream.width, stream.height), count = size, min(2, seconds) * fps
        frames = (av.VideoFrame.from_ndarray(np.roll(pixels, 2 * at, axis=1), "rgb24") for at in range(count))
        samples = [one for frame in itertools.chain(frames, [None]) for one in stream.encode(frame)]
        for start, sample in itertools.product(range(0, seconds * fps, count), samples):
            packet = av.Packet(bytes(sample))
            packet.stream, packet.time_base, packet.is_keyframe = stream, sample.time_base, sample.is_keyframe
            packet.pts, packet.dts, packet.duration = sample.pts + start, sample.dts + start, 1
            file.mux(packet)
    return buffer.getvalue()


def chat(content, count=1):
    message = json.dumps({"role": "user", "content": content}).encode()
    return RawInput("", messages=b"[" + b",".join([message] * count) + b"]")


def past_each_limit(ask_vision, ask_audio):
    """The case, words of its refusal, and the work."""
    big, hello = bytes(65 * MIB), RawInput("Hello")
    yield "65 MiB file", "max_media_bytes", partial(ask_vision, RawInput("", [big]))
    text = base64.b64encode(big)
    yield "the same in base64", "max_media_bytes", partial(ask_vision, RawInput("", [text]))
    part = {"type": "image_url", "image_url": {"url": "data:;base64," + text.decode()}}
    yield "the same in messages", "max_media_bytes", partial(ask_vision, chat([part]))
    yield "256 megapixels", "max_image_pixels", partial(ask_vision, RawInput("", [blank_png(16000, 16000)]))
    yield "2 h 1 s of WAV", "limit of 7200 s", partial(ask_audio, RawInput("", audio=[noise(7201, 8000)]))
    bare_mp3 = silence(7201, "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    ogg = RawInput("", audio=[silence(7201, "ogg", "libopus")])
    yield "2 h 1 s of Ogg", "limit of 7200 s", partial(ask_audio, ogg)
    clips = {
        "live WebM": silence(7201, "webm", "libopus", live="1"),
        "bare MP3": bare_mp3,
        "joined MP3s": silence(1, "mp3", "libmp3lame") + bare_mp3,
        "2.5 ms WebM": webm_of_shortest_frames(7201),  # so many packets that keeping them would pass the cap
    }
    for name, clip in clips.items():
        yield f"{NO_LENGTH}{name}", "limit of 7200 s", partial(ask_audio, RawInput("", audio=[clip]))
    for name, words, film, parameters in (
        ("2 h 1 s of video", "limit of 7200 s", footage(7201, (64, 64)), b"{}"),
        ("frames of 37 megapixels", "max_video_pixels", footage(1, (8192, 4608), fps=1), b"{}"),
        ("900 frames", "max_video_frames", footage(30, (64, 64)), b'{"fps": 30, "num_frames": 900}'),
    ):
        parameters = b'{"mm_processor_kwargs": %b}' % parameters
        yield name, words, partial(ask_vision, RawInput("", videos=[film]), parameters)
    page, buffer = Image.new("L", (64, 64)), io.BytesIO()
    page.save(buffer, "PDF", save_all=True, append_images=[page] * 999)
    yield "1,000 pages", "limit_mm_per_prompt", partial(ask_vision, RawInput("", [buffer.getvalue()]))
    yield "65 images", "limit_mm_per_prompt", partial(ask_vision, RawInput("", [CAT.read_bytes()] * 65))
    yield "17 MiB of text", "max_text_bytes", partial(ask_vision, RawInput("a " * (17 * MIB // 2)))
    yield "120 MiB of tiny turns", "max_text_bytes", partial(ask_vision, chat("a", 4_000_000))
    yield "15 MiB of text", "the context", partial(ask_vision, RawInput("a " * (15 * MIB // 2)))
    yield "15 MiB of tiny turns", "the context", partial(ask_vision, chat("a", 470_000))
    yield "2 MiB of parameters", "max_parameter_bytes", partial(ask_vision, hello, b" " * 2 * MIB)
    yield "100,000 levels", "max_parameter_depth", partial(ask_vision, hello, b"[" * 100_000)
    yield "n 129", "`n`", partial(ask_vision, hello, b'{"n": 129}')
    yield "logprobs 21", "`logprobs`", partial(ask_vision, hello, b'{"logprobs": 21}')


def usual_and_tenfold(ask_vision, ask_audio):
    read = partial(ask_vision, context_length=10**6)
    for name, size in (("12 megapixels", (4000, 3000)), ("120 megapixels", (12650, 9487))):
        yield name, partial(ask_vision, RawInput("Why?", [photo(*size)]))
    for minutes in (3, 30):
        clip = RawInput("", audio=[noise(60 * minutes, 22050)])
        yield f"{minutes} minutes of audio", partial(ask_audio, clip, b'{"language": "en"}')
    for minutes in (1, 10):
        film = RawInput("Why?", videos=[footage(60 * minutes, (1280, 720))])
        yield (
            f"{minutes} minutes of video",
            partial(ask_vision, film, b'{"mm_processor_kwargs": {"num_frames": 16}}'),
        )
    for count in (10_000, 100_000):
        yield f"{count} words", partial(read, RawInput("The rain is thin. " * (count // 4)))
    for count in (1000, 10_000):
        yield f"{count} turns", partial(read, chat("The rain is thin.", count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["refusals", "growth"])
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--speech-model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in the server
    all_settings = [parse_settings({"model": m}) for m in (arguments.vision_model, arguments.speech_model)]
    ask_vision, ask_audio = (
        partial(ask, prompt_builder(load_family(Checkpoint.open(s)), s)) for s in all_settings
    )
    if arguments.what == "growth":
        cases, cap = ((name, None, work) for name, work in usual_and_tenfold(ask_vision, ask_audio)), None
    else:
        cases, cap = past_each_limit(ask_vision, ask_audio), MEMORY_CAP
    num_wrong = 0
    for name, words, work in cases:
        seconds, memory, refusal = measure(work, cap)
        is_quick = seconds < 1 or name.startswith(NO_LENGTH)  # such a file has to be counted
        is_right = refusal is None if words is None else words in (refusal or "") and is_quick
        num_wrong += not is_right
        print(f"{name:32} {seconds:6.2f} s {memory / MIB:6.0f} MiB", "" if is_right else f"WRONG: {refusal}")
    sys.exit(bool(num_wrong))


if __name__ == "__main__":
    main()
