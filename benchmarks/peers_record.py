"""The figures of peers.py, and the ratios that follow from them."""

import statistics
from collections.abc import Iterable

import msgspec

from benchmarks.peers_engines import Engine
from benchmarks.peers_rows import ROWS

# A peer that has less than this share of a rival peer's figure cannot be the best, even on a noisy machine.
_CLEARLY_SLOWER = 0.7
# For the only peer on a file, which has no such rival, this is the share of our figure.
_FAR_SLOWER = 0.5


class Result(msgspec.Struct):
    """What one engine did in one row of one heat."""

    row: str  # or "start", "memory" or "beyond-kv"
    engine: str
    heat: int
    rounds: list[float] = []
    trial: float | None = None

    @property
    def figure(self) -> float:
        return statistics.median(self.rounds)


class Ratio(msgspec.Struct):
    """Our figure over a peer's."""

    value: float
    peer: str
    basis: str  # "turns", "trials", or "heats" if the two did not take turns


class Results(msgspec.Struct):
    """The results for one model."""

    results: list[Result] = []

    def engines(self, row: str | None = None) -> list[Engine]:
        names = [result.engine for result in self.results if row in (None, result.row)]
        return [Engine.parse(name) for name in dict.fromkeys(names)]

    def _of(self, row: str, engine: Engine) -> list[Result]:
        return [result for result in self.results if result.row == row and result.engine == str(engine)]

    def figure(self, row: str, engine: Engine) -> float | None:
        """Return the median of the engine's rounds in all heats."""
        return _median(figure for result in self._of(row, engine) for figure in result.rounds)

    def trial(self, row: str, engine: Engine) -> float | None:
        return _median(result.trial for result in self._of(row, engine) if result.trial)

    def _ratio_over(self, row: str, ours: Engine, peer: Engine) -> Ratio | None:
        our_heats = {result.heat: result for result in self._of(row, ours) if result.rounds}
        (theirs,) = self._of(row, peer)
        if not our_heats or not theirs.rounds:
            return None
        if theirs.heat in our_heats:
            return Ratio(our_heats[theirs.heat].figure / theirs.figure, str(peer), "turns")
        return Ratio(self.figure(row, ours) / theirs.figure, str(peer), "heats")

    def peers(self, row: str, ours: Engine) -> list[Engine]:
        return [peer for peer in self.engines(row) if ours.is_held_to(peer, ROWS[row].has_images)]

    def ratio(self, row: str, ours: Engine) -> Ratio | None:
        """Return the least of our ratios over our peers, each from the heat in which that peer ran."""
        peers = self.peers(row, ours)
        ratios = list(filter(None, (self._ratio_over(row, ours, peer) for peer in peers)))
        our_trial = self.trial(row, ours)
        if not ratios and our_trial:
            tried = [peer for peer in peers if self.trial(row, peer)]
            ratios = [Ratio(our_trial / self.trial(row, peer), str(peer), "trials") for peer in tried]
        return min(ratios, key=lambda ratio: ratio.value, default=None)

    def _best_sign(self, row: str, engine: Engine) -> float:
        """Return the engine's trial, or else its best round. One slow round then drops no peer."""
        rounds = [figure for result in self._of(row, engine) for figure in result.rounds]
        return self.trial(row, engine) or max(rounds, default=0)

    def is_clearly_slower(self, row: str, peer: Engine, engines: Iterable[Engine]) -> bool:
        """Return whether `peer` can no longer decide a target of any of our `engines`."""
        if not self._best_sign(row, peer):  # it has not been measured yet
            return False
        bars = []
        for ours in engines:
            if not ours.is_held_to(peer, ROWS[row].has_images):
                continue
            if ours.reads_gguf:
                bars.append(_FAR_SLOWER * self._best_sign(row, ours))
            else:
                best = max(self._best_sign(row, rival) for rival in self.peers(row, ours))
                bars.append(_CLEARLY_SLOWER * best)
        return self._best_sign(row, peer) < min(bars, default=0)


def _median(figures: Iterable[float]) -> float | None:
    figures = list(figures)
    return statistics.median(figures) if figures else None


class Record(msgspec.Struct):
    """One run. It is saved as JSON."""

    machine: str
    bandwidth: float  # bytes a second
    rates: dict[str, float]  # operations a second, by precision
    versions: dict[str, str] = {}
    options: dict[str, object] = {}
    by_size: dict[str, Results] = {}
    errors: dict[str, str] = {}
