from benchmarks import soak


def test_a_short_soak(tmp_path, capsys):
    soak.run(tmp_path, num_requests=400, num_clients=16)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("400 requests", *map(repr, soak.KINDS), "hit by a kill"))
