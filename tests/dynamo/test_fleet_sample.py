"""samples/dynamo.sh, as it is written."""

import os
import re
import subprocess

import psutil

from tests.support.media import ROOT


def test_the_sample_asks_two_workers_and_leaves_nothing_behind(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    finished = subprocess.run(
        [ROOT / "samples/dynamo.sh"], env=environment, capture_output=True, text=True, timeout=900
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("Madrid") == 2
    assert len(set(re.findall(r"\(worker (\w+),", finished.stdout))) == 2
    assert not list(tmp_path.glob("*/*.log"))
    processes = psutil.process_iter(["environ"], ad_value={})
    assert not [process for process in processes if process.info["environ"].get("TMPDIR") == str(tmp_path)]
