from benchmarks import peers_report


def test_each_setting_is_held_to_the_best_of_its_peers(tmp_path):
    stream = {"despina": 10, "vllm": 4, "llama.cpp:F16": 8, "despina:int8": 16, "llama.cpp:Q8_0": 15}
    record = {
        "machine": "A processor: avx2",
        "bandwidth": 68.452e9,
        "rates": {"float32": 1e11, "bfloat16": 3.2212e11, "int8": 6e11},
        "figures": {"1.7B": {"one-stream": stream, "prefill": {"despina": 90, "vllm": 100}}},
    }
    lines = peers_report.tables(record).splitlines()
    assert "| despina over its peers (target 1.0) | 1.25 (without llama.cpp:BF16) | 0.90 (missed) |" in lines
    assert "| despina:int8 over its peers (target 1.1) | 1.07 (missed) |  |" in lines
    assert "| despina, share of the limit | 50% | 90% |" in lines
    peers_report.plot(record, tmp_path / "peers.png")
    assert (tmp_path / "peers.png").stat().st_size > 5000
