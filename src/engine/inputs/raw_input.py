"""A request's input, as the client sent it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from despina.engine.chat.messages import Attachment
from despina.engine.config.settings import Modality
from despina.engine.inputs.relay import Relay
from despina.errors import InvalidRequest

if TYPE_CHECKING:
    from despina.engine.inputs.media_decoder import MediaReader


@dataclass(frozen=True)
class RawInput:
    """A request's input, not yet checked. A media item is a file's bytes, its base64, a data URL or a URL."""

    text: str
    images: Sequence[bytes | str] = ()
    audio: Sequence[bytes | str] = ()
    messages: bytes = b""  # JSON, in place of the text and the media; it is parsed on a worker
    closed_inputs: Mapping[str, str] = field(default_factory=dict)  # media that cannot be served, and why
    token_ids: Sequence[int] = ()  # in place of all the rest
    videos: Sequence[bytes | str] = ()
    has_ended: threading.Event = field(default_factory=threading.Event)  # once set, work on its files stops
    files: "MediaReader | None" = None  # if it shares its limits on time with the other inputs of a list
    # These two are for the Dynamo worker alone, since an offer names a peer to connect to.
    offers_kv: bool = False  # the first choice's last output is to have a `kv_offer`
    remote_kv: Mapping[str, Any] | None = None  # another engine's `kv_offer` for the same prompt
    relay: Relay = field(default_factory=Relay)  # from Dynamo's front end

    @property
    def media(self) -> dict[Modality, Sequence[bytes | str]]:
        """The media items by modality, not counting those inside `messages`."""
        return {"image": self.images, "audio": self.audio, "video": self.videos}

    @property
    def has_media(self) -> bool:
        return any(self.media.values())

    @property
    def attachments(self) -> list[Attachment]:
        attachments = []
        for modality, items in self.media.items():
            attachments += [Attachment(modality, item) for item in items]
        return attachments


@contextmanager
def naming_item(item: Attachment, index: int) -> Iterator[None]:
    """Make a refusal that is raised in the block say which media item it is about."""
    try:
        yield
    except InvalidRequest as error:
        place = f" (`{item.place}`)" if item.place else ""
        raise InvalidRequest(f"{item.modality} {index}{place}: {error}") from error
