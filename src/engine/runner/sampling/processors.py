"""Applies requests' logits processors to a batch: biases, masks and grammars, and a feature's own rule."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.interface import Upload
from despina.engine.request import LogitsRule
from despina.engine.runner.request_table import RequestTable
from despina.engine.runner.sampling.token_mask import allowed_bits
from despina.engine.structured_output.grammar import compute_bitmasks, start_bitmasks
from despina.errors import DespinaError, InvalidRequest

_BIT_VALUES = 1 << np.arange(8, dtype=np.uint8)


class Unprocessed(NamedTuple):
    """The rows of a batch whose logits could not be processed. Their tokens must not be used."""

    void_rows: list[int]  # past a proposal, which is then rejected
    unsampled: list[int]  # request indices, whose grammar was too slow


def start_grammars(table: RequestTable, req_indices: np.ndarray) -> None:
    """Have the grammars compute their bitmasks beside the forward pass, where the last token is known."""
    outputs = {}
    for req_index in table.logits_processors.keys() & req_indices.tolist():
        matcher = table.logits_processors[req_index].matcher
        if not matcher:
            continue
        matcher.proposal = table.proposals.get(req_index, [])
        output_ids = table.output_ids(req_index)
        if len(output_ids) and output_ids[-1] >= 0:  # a placeholder is negative
            outputs[matcher] = output_ids
    start_bitmasks(outputs)


def apply_processors(
    logits: Tensor,
    table: RequestTable,
    req_indices: np.ndarray,
    depths: np.ndarray,
    upload: Upload,
    failures: dict[int, DespinaError],
) -> Unprocessed:
    """Bias and mask `logits` in place. A request that is left with no token to choose joins `failures`."""
    requests = req_indices.tolist()
    row_depths = depths.tolist()
    outputs = {}  # for each row that has processors, the output up to it
    grammar_outputs = {}
    rule_outputs: dict[LogitsRule, dict[int, np.ndarray]] = {}
    for row, req_index in enumerate(requests):
        processors = table.logits_processors.get(req_index)
        if not processors:
            continue
        outputs[row] = table.output_ids(req_index, row_depths[row])
        if processors.matcher and row_depths[row] == 0:
            grammar_outputs[processors.matcher] = outputs[row]
        if processors.rule:
            rule_outputs.setdefault(processors.rule, {})[row] = outputs[row]
    has_other_work = len(grammar_outputs) < row_depths.count(0)
    compute_bitmasks(grammar_outputs, has_other_work)

    edits = _LogitEdits(logits.shape[1])
    for row, output_ids in outputs.items():
        edits.add_row(table, row, requests[row], row_depths[row], output_ids)
    edits.apply(logits, upload)
    for rule, outputs_by_row in rule_outputs.items():
        rule.apply(logits, outputs_by_row, upload)
    failures.update(edits.failures)
    return edits.unprocessed


class _LogitEdits:
    """Collects a batch's biases and masks on the host, so that each takes one upload."""

    def __init__(self, vocab_size: int) -> None:
        self.unprocessed = Unprocessed(void_rows=[], unsampled=[])
        self.failures: dict[int, DespinaError] = {}
        self._vocab_size = vocab_size
        self._biased_cells: list[np.ndarray] = []  # in the flattened logits
        self._biases: list[np.ndarray] = []
        self._masks: dict[int, np.ndarray] = {}  # by row

    def add_row(
        self, table: RequestTable, row: int, req_index: int, depth: int, output_ids: np.ndarray
    ) -> None:
        processors = table.logits_processors[req_index]
        grammar_result = None
        if processors.matcher:
            grammar_result = processors.matcher.result_after(output_ids, depth)
            if grammar_result is None:
                if depth:
                    self.unprocessed.void_rows.append(row)
                else:
                    self.unprocessed.unsampled.append(req_index)
                return
        bias = processors.bias
        if bias:
            self._biased_cells.append(bias.token_ids + row * self._vocab_size)
            self._biases.append(bias.values)
        try:
            bits = allowed_bits(processors, output_ids, self._vocab_size, grammar_result)
        except InvalidRequest as error:
            if depth:  # the request may never get there
                self.unprocessed.void_rows.append(row)
            else:
                self.failures[req_index] = error
            return
        if bits is not None:
            self._masks[row] = bits

    def apply(self, logits: Tensor, upload: Upload) -> None:
        if self._biases:
            cells = upload(np.concatenate(self._biased_cells))
            biases = upload(np.concatenate(self._biases))
            logits.view(-1).index_add_(0, cells, biases)
        if self._masks:
            rows = upload(np.array(list(self._masks)))
            packed = upload(np.stack(list(self._masks.values())))
            bits = packed[:, :, None] & upload(_BIT_VALUES)
            is_banned = bits.flatten(1)[:, : self._vocab_size] == 0
            logits[rows] = logits[rows].masked_fill_(is_banned, -torch.inf)
