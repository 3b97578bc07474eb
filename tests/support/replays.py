"""Recorders for the tests of decode graphs."""


def run_again(step, max_rows):
    """Stands in for a CUDA graph: it too sees only the static buffers, and runs the padding."""
    return lambda num_rows: step()


def counting(record, replays):
    """`record`, with each replay's number of rows noted in `replays`."""

    def counted(step, max_rows):
        replay = record(step, max_rows)
        return lambda num_rows: (replays.append(num_rows), replay(num_rows))

    return counted
