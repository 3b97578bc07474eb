"""Gets a model's files from the Hugging Face hub, or from its cache, all of one commit."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    get_session,
    hf_hub_download,
    hf_hub_url,
    model_info,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import build_hf_headers, filter_repo_objects, hf_raise_for_status, tqdm

from despina.errors import LoadError, describe

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_ANSWER_SECONDS = 30
_RETRY_SECONDS = (1, 2, 4, 8)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _patiently(call: Callable[[], _Result]) -> _Result:
    """Repeat `call` while the hub is busy. Its client retries neither a branch's lookup nor a file's 503."""
    for seconds in _RETRY_SECONDS:
        try:
            return call()
        except Exception as error:
            cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
            if not isinstance(cause, HfHubHTTPError) or cause.response.status_code not in _BUSY_STATUSES:
                raise
        time.sleep(seconds)
    return call()


def _online_or_cached(download: Callable[..., _Result]) -> _Result:
    """Call `download`, or read the cache if the hub will not list the files.

    The hub's client does this itself from version 2, which transformers 5.17 does not allow.
    """
    try:
        return _patiently(download)
    except HfHubHTTPError as error:
        with suppress(LocalEntryNotFoundError):
            return download(local_files_only=True)
        raise error


def _read_range(url: str, headers: dict[str, str], start: int, stop: int) -> bytes:
    session = get_session()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_ANSWER_SECONDS) as reply:
        hf_raise_for_status(reply)
        # A mirror may ignore the range, and send the file from its start.
        skipped = start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        data = bytearray()
        for chunk in reply.iter_bytes():
            data += chunk
            if skipped + len(data) >= stop:
                break
    return bytes(data[start - skipped : stop - skipped])


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    name: str
    commit: str
    download_dir: str | None
    files: tuple[str, ...] | None  # None if the hub did not answer, so that only the cache is read

    @classmethod
    def open(cls, name: str, revision: str | None, download_dir: str | None) -> "Snapshot":
        """Find the commit that `revision` stands for. If the hub does not say, the cache does."""
        resolve = partial(resolve_revision, name, revision=revision, cache_dir=download_dir)
        try:
            # Only this call has a time limit, so it is the one to meet a hub that never answers.
            info = _patiently(partial(model_info, name, revision=revision, timeout=_ANSWER_SECONDS))
            _patiently(resolve)  # This notes the branch in the cache. On a 503, it returns an older commit.
            files = tuple(file.rfilename for file in info.siblings or ())
            return cls(name, str(info.sha), download_dir, files)
        except Exception as error:
            failure = error
        try:
            commit = resolve(local_files_only=True).resolved
            snapshot_download(
                name, revision=commit, cache_dir=download_dir, allow_patterns=[], local_files_only=True
            )
        except Exception:
            raise LoadError(
                f"{name!r} is no folder, and the hub did not provide it. {describe(failure)}"
            ) from failure
        if not isinstance(failure, OfflineModeIsEnabled):
            logger.warning("Using the files of %s that are in the cache. %s", name, describe(failure))
        return cls(name, commit, download_dir, files=None)

    def cached_folder(self) -> Path:
        """Return the commit's folder, with whatever the cache holds."""
        return self.download([], may_lack=True, is_quiet=True)

    def has_cached(self, file: str) -> bool:
        found = try_to_load_from_cache(self.name, file, self.download_dir, revision=self.commit)
        return isinstance(found, str)

    def read_range(self, file: str, start: int, stop: int) -> bytes:
        """Fetch these bytes of `file`, without keeping them. There are fewer if it ends before `stop`."""
        url = hf_hub_url(self.name, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            return _patiently(partial(_read_range, url, headers, start, stop))
        except Exception as error:
            raise LoadError(f"cannot download the files of {self.name}. {describe(error)}") from error

    def download(
        self,
        patterns: Sequence[str],
        ignored: Sequence[str] = (),
        may_lack: bool = False,
        is_quiet: bool = False,
    ) -> Path:
        """Return the commit's folder, with its files that match `patterns` and not `ignored`.

        With `may_lack`, it is no error that an offline cache holds only some of them.
        """
        location: dict[str, Any] = {"revision": self.commit, "cache_dir": self.download_dir}
        download = partial(
            snapshot_download,
            self.name,
            **location,
            allow_patterns=list(patterns),
            ignore_patterns=list(ignored),
            local_files_only=self.files is None,
            tqdm_class=_NoProgressBar if is_quiet else None,
        )
        wanted = filter_repo_objects(self.files or (), allow_patterns=[*patterns], ignore_patterns=[*ignored])
        try:
            folder = Path(str(_online_or_cached(download)))
            for file in wanted:  # if its own listing fails, that call returns whatever the cache holds
                _patiently(partial(hf_hub_download, self.name, file, **location))
            return folder
        except Exception as error:
            if may_lack and isinstance(error, IncompleteSnapshotError):
                return Path(error.snapshot_path)
            raise LoadError(f"cannot download the files of {self.name}. {describe(error)}") from error
