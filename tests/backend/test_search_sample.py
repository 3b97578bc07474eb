"""samples/search.py as it is written, on its own model repository."""

import subprocess
import sys

from tests.support.media import ROOT
from tests.support.pdfs import pdf_of
from tests.support.server import Server


def test_the_sample_answers_from_the_right_page(tmp_path):
    filler = "The garden is green and the birds sing in it all day. " * 20
    own = tmp_path / "notes.pdf"
    own.write_bytes(
        pdf_of(f"BT /F 2 Tf 5 30 Td ({filler}The spare key is under the blue pot.) Tj ET", (2000, 60))
    )
    scan = tmp_path / "scan.pdf"
    scan.write_bytes(pdf_of("0 0 9 9 re f"))
    empty = tmp_path / "empty.pdf"
    empty.touch()

    with Server(ROOT / "samples/search_models") as server:
        command = [sys.executable, ROOT / "samples/search.py", "--url", server.grpc_url]
        by_default, from_own = [
            subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
            for arguments in ([], ["Where is the spare key?", "--pdfs", own, scan, empty])
        ]
    answer = by_default.splitlines()[-1]
    assert "three years" in answer and answer.endswith("[kettle_manual.pdf, page 3]")
    assert from_own.rstrip().endswith("[notes.pdf, page 1]")
    assert "Skipping page 1 of scan.pdf" in from_own and "Indexed 3 passages" in from_own
    assert "Skipping empty.pdf" in from_own
    # Only the last passage, which ends with the page, has the key.
    scores = [float(line.split()[0]) for line in from_own.splitlines() if "notes.pdf, page 1:" in line]
    assert scores[0] > 0 > scores[1]
