import json
import subprocess

from tests.support.media import ROOT


def perf_analyzer(kind, flags, folder):
    """Sends four requests from samples/perf_analyzer_KIND.json. Returns the text of each answer."""
    export = folder / f"{kind}.json"
    command = ["ci/perf_analyzer.sh", *flags, "--request-count", "4"]
    command += ["--input-data", f"samples/perf_analyzer_{kind}.json", "--profile-export-file", export]
    # This version exports uninitialised memory for an absent output, and stops writing if that is a NaN.
    for _ in range(5):
        export.unlink(missing_ok=True)
        finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180)
        assert finished.returncode == 0 and "Throughput" in finished.stdout, (
            finished.stdout + finished.stderr[:2000]
        )
        if (text := export.read_bytes().decode(errors="replace")).endswith('"}'):
            break
    requests = json.loads(text)["experiments"][0]["requests"]
    assert len(requests) == 4
    return ["".join(part["text_output"] for part in request["response_outputs"]) for request in requests]
