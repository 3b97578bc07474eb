from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from despina.engine.runner.transfer import Transfer
from despina.engine.transcription.timestamps import TimestampRules

RULES = TimestampRules(end_id=20, first_id=25, max_first_index=3)


@pytest.mark.device
def test_the_rules_are_transformers_along_random_outputs():
    config = SimpleNamespace(no_timestamps_token_id=24, eos_token_id=20, max_initial_timestamp_index=3)
    theirs, outputs = WhisperTimeStampLogitsProcessor(config, 0), torch.zeros(200, 0, dtype=torch.long)
    device, random = (
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        torch.Generator().manual_seed(0),
    )
    transfer = Transfer(device)
    for _ in range(14):
        logits = 3 * torch.randn(201, 90, generator=random) - torch.arange(90) / 12
        ours = logits.to(device, copy=True)
        transfer.next_step()
        RULES.apply(ours, {row: np.array(ids) for row, ids in enumerate(outputs.tolist())}, transfer.upload)
        expected = theirs(outputs, logits[:-1])
        assert torch.equal(ours.cpu(), torch.cat([expected, logits[-1:]]))
        outputs = torch.cat([outputs, expected.argmax(1, keepdim=True)], dim=1)
    assert 0.2 < (outputs >= RULES.first_id).float().mean() < 0.8
