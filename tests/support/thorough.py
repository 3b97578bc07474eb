"""Costly repeats of checks that the usual run makes on another variant. `ci/test.sh --all` adds them.

Most of their time is a server's processes importing torch and transformers.
"""

import re

_PATTERNS = [
    r"test_the_server_gives_transformers_answers\[(?!qwen2_5_vl)",
    r"test_two_ranks_answer_as_one_does.*\[(?!mllama)",
    r"test_smolvlm_on_three_ranks",
    r"test_a_rank_from_torchrun",
    r"test_a_rank_that_is_killed_or_hangs.*\[suspend",
    r"test_no_process_outlives_the_server\[terminate",
    r"test_smolvlm_gives_transformers_tokens\[tiled",
    r"test_the_library_sample",
    r"test_an_installed_copy_serves_the_photo\[git",
    r"test_a_vllm_model_runs_on_a_triton_from_path",
    r"test_a_closed_gate_in_the_real_server\[audio",
    r"test_the_gpu_script_in_its_tiny_form",
    r"test_padded_replays_give_the_same_tokens\[(?!qwen2)",
    r"test_on_the_kernels\[(?!(llama|fuyu|gemma2|gemma3|whisper|qwen2_vl|qwen2_5_vl)\])",
    r"test_every_chunk_size\[(1|16)-",
]
is_thorough = re.compile("|".join(_PATTERNS)).match
