"""Which test files share a server. A load takes seconds, so a group's files run in a row, in one worker."""

from contextlib import ExitStack
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# Each name is a function of tests.support.shared_servers. A group's files run in this order, so one that
# kills an engine comes last. Any other file is a group of its own, and its server starts with no models.
SHARING_FILES = {
    "shipped_models": [
        "backend/test_real_models.py",
        "backend/test_gguf.py",
        "backend/test_whisper.py",
        "gateway/test_pdfs.py",
        "gateway/test_speculation.py",
        "gateway/test_api.py",
    ],
    "limited_vision_model": ["backend/test_protocol.py", "backend/test_inputs.py", "cli/test_bench.py"],
    "roomy_vision_model": ["backend/test_isolation.py", "backend/test_http_front.py"],
    "reasoning_model": [
        "gateway/test_reasoning.py",
        "gateway/test_chat_apis.py",
        "gateway/test_coding_agents.py",
        "gateway/test_bodies.py",
    ],
    "retrieval_models": [
        "backend/test_retrieval.py",
        "gateway/test_retrieval.py",
        "gateway/test_retrieval_clients.py",
    ],
    "stored_models": ["released/test_version_1.py", "gateway/test_video.py"],
}
_GROUP_OF_FILE = {TESTS / file: group for group, files in SHARING_FILES.items() for file in files}
_PLACE_OF_FILE = {path: place for place, path in enumerate(_GROUP_OF_FILE)}


def group_of(path):
    return _GROUP_OF_FILE.get(path, str(path.relative_to(TESTS.parent)))


def gather_groups(items):
    """Move each group's tests to where its first one is, and mark them for `--dist=loadgroup`."""
    groups = {}
    for item in items:
        groups.setdefault(group_of(item.path), []).append(item)
    items.clear()
    for group, members in groups.items():
        for item in sorted(members, key=lambda item: _PLACE_OF_FILE.get(item.path, 0)):
            item.add_marker(pytest.mark.xdist_group(group))
            items.append(item)


class GroupServers:
    """Starts a group's server for its first file, and stops it after its last."""

    def __init__(self, session, tiny, tmp_path_factory):
        self._tiny = tiny
        self._new_folder = tmp_path_factory.mktemp
        self._last_files = {group_of(item.path): item.path for item in session.items}
        self._group = None
        self._server = None
        self._stack = ExitStack()

    def server_for(self, path):
        from tests.support import shared_servers  # the engine's tests run without Triton's client

        group = group_of(path)
        if group != self._group:
            self.close()
            start = getattr(shared_servers, group) if group in SHARING_FILES else shared_servers.no_models
            self._server = self._stack.enter_context(start(self._new_folder("server"), self._tiny))
            self._group = group
        self._server.make_latest()
        return self._server

    def finish(self, path):
        if self._last_files[group_of(path)] == path:
            self.close()

    def close(self):
        self._group = None
        self._stack.close()
