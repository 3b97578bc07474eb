from benchmarks import soak


def test_a_short_soak(tmp_path, capsys):
    soak.run(tmp_path, num_requests=600, num_clients=32)
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("600 requests", "'bad'", "'cancelled'", "'good'", "hit by a kill")
    )
