"""A runner for the scheduler's tests, whose "KV" is a record of everything that each token could see."""

from despina.engine.kv_cache.kinds.attention import CausalAttention
from despina.engine.scheduler.output import ModelRunnerOutput


def visible_content(prompt, token_ids, position):
    """Of integers alone: the hashes of bytes and of None differ between runs."""
    end = next((end for start, end in prompt.bidirectional_spans if start <= position < end), position + 1)
    media = tuple((*item.key, int(item.positions[0])) for item in prompt.media if item.positions[0] < end)
    spans = tuple(span for span in prompt.bidirectional_spans if span.start < end)
    cross = tuple(prompt.cross.media[0].key if prompt.cross else ())
    return hash((position, tuple(token_ids[:end]), media, spans, cross))


def next_token(prompt, token_ids):
    return visible_content(prompt, token_ids, len(token_ids) - 1) % 3


def solo_answer(request):
    token_ids = list(request.prompt.token_ids)
    for _ in range(request.max_tokens):
        token_ids.append(next_token(request.prompt, token_ids))
        if token_ids[-1] in request.stop_token_ids:
            break
    return token_ids[len(request.prompt.token_ids) :]


class Row:
    """A running request, as the runner knows it."""

    def __init__(self, admission):
        self.request = admission.request
        self.prompt = admission.request.prompt
        self.token_ids = self.prompt.token_ids + admission.output_ids
        self.tables = admission.block_ids
        self._contents = []

    def contents(self, end):
        """Return what each token sees, at least up to `end`. Most of a simulation's time would go here."""
        for position in range(len(self._contents), end):
            self._contents.append(visible_content(self.prompt, self.token_ids, position))
        return self._contents

    def drop_tokens(self, count):
        length = len(self.token_ids) - count
        del self.token_ids[length:]
        del self._contents[length:]


class RecordingRunner:
    """Fails a step that reads a slot with other content than its token should see.

    The steps of the requests in `doomed` fail, and leave garbage. If there is a group of recurrent states, it
    must be the last but one.
    """

    def __init__(self, limits, doomed=()):
        self.limits, self.doomed = limits, doomed
        self.request_table, self.slots = {}, {}
        self.groups = limits.groups
        self.text_groups = [
            (index, group.kind)
            for index, group in enumerate(self.groups)
            if isinstance(group.kind, CausalAttention)
        ]
        self.cross_groups = [index for index, group in enumerate(self.groups) if not group.kind.follows_text]
        self.can_roll_back = limits.can_roll_back
        self.media_cost = 0  # of each item, in tokens
        self.num_accepted = {}  # in the last step, by request index
        self.checked = set()  # the requests whose last chunk had proposals
        self.encoding = (None, 0)  # it keeps only its latest item: the key, and the work that is left

    def encoder_cost(self, item):
        return self.encoding[1] if item.key == self.encoding[0] else self.media_cost

    def execute(self, scheduled):
        self.apply(scheduled)
        self.check_budget(scheduled)
        chunks = self.shifted_chunks(scheduled)
        for req_index, token_ids in scheduled.proposals.items():
            self.request_table[req_index].token_ids.extend(token_ids)
        rewound = set(scheduled.rewound).difference(scheduled.freed_indices)
        assert rewound <= {req_index for req_index, start, end in chunks if end == start + 1}
        if not self.can_roll_back:
            for req_index, start, end in chunks:
                if req_index not in rewound:
                    self.advance_state(req_index, start, end - len(scheduled.proposals.get(req_index, ())))
        for chunk in chunks:
            self.write(*chunk)
        result = ModelRunnerOutput()
        for req_index, start, end in chunks:
            row = self.request_table[req_index]
            if row.request.id in self.doomed:
                result.failures[req_index] = "doomed"
                continue
            self.read(row, start, end)
            if end == len(row.token_ids):
                self.sample(req_index, scheduled.proposals.get(req_index, []), result)
        self.checked -= {req_index for req_index, _, _ in chunks}
        self.checked |= scheduled.proposals.keys()
        self.num_accepted = {index: len(result.further.get(index, ())) for index in scheduled.proposals}
        return result

    def apply(self, scheduled):
        for item in scheduled.encode_ahead[:1]:
            assert scheduled.chunks and 1 <= scheduled.encoder_budget <= self.limits.prefill_budget
            self.encoding = (item.key, max(0, self.encoder_cost(item) - scheduled.encoder_budget))
        for req_index in scheduled.rewound:
            self.request_table[req_index].drop_tokens(1)
        for req_index in scheduled.freed_indices:
            del self.request_table[req_index]
            self.checked.discard(req_index)
        for admission in scheduled.admissions:
            req_index = admission.req_index
            assert req_index not in self.request_table and 0 <= req_index < self.limits.max_num_reqs
            assert all(
                0 <= block < self.limits.num_blocks for table in admission.block_ids for block in table
            )
            row = self.request_table[req_index] = Row(admission)
            self.slots.update(dict.fromkeys(self.cross_slots(row), row.request.id))
        for req_index, group, block in scheduled.new_blocks:
            assert 0 <= block < self.limits.num_blocks
            self.request_table[req_index].tables[group].append(block)

    def shifted_chunks(self, scheduled):
        """Move chunks on by the accepted proposals. A recurrent state has yet to advance over those."""
        if not scheduled.unsettled:
            return scheduled.chunks
        chunks = []
        for req_index, start, end in scheduled.chunks:
            shift = self.num_accepted[req_index] if req_index in scheduled.unsettled else 0
            chunks.append((req_index, start + shift if self.can_roll_back else start, end + shift))
        return chunks

    def write(self, req_index, start, end):
        row = self.request_table[req_index]
        assert start < end
        for span in row.prompt.bidirectional_spans:
            assert not span.start < end < span.end
        contents = row.contents(end)
        is_doomed = row.request.id in self.doomed
        for index, _ in self.text_groups:
            for position, slot in enumerate(self.slots_of(row, index, start, end), start):
                self.slots[slot] = "garbage" if is_doomed else (index, contents[position])

    def read(self, row, start, end):
        spans = [span.start for span in row.prompt.bidirectional_spans if span.start <= start < span.end]
        contents = row.contents(end)
        for index, kind in self.text_groups:
            first = min([kind.first_key(start), *spans])
            found = [self.slots[slot] for slot in self.slots_of(row, index, first, end)]
            assert found == [(index, content) for content in contents[first:end]]
        for slot in self.cross_slots(row):
            assert self.slots[slot] == row.request.id

    def sample(self, req_index, proposals, result):
        row = self.request_table[req_index]
        token_ids = row.token_ids
        row.drop_tokens(len(proposals))
        token_ids.append(row.contents(len(token_ids))[len(token_ids) - 1] % 3)
        result.token_ids[req_index] = token_ids[-1]
        for proposed in proposals:
            if proposed != token_ids[-1]:
                break
            token_ids.append(next_token(row.prompt, token_ids))
            result.further.setdefault(req_index, []).append((token_ids[-1], None))

    def advance_state(self, req_index, start, end):
        """A state is a record of its last token, in each of its blocks. It overwrites any KV there."""
        row = self.request_table[req_index]
        group, table, is_doomed = self.groups[-2], row.tables[-2], row.request.id in self.doomed
        contents = row.contents(end)

        def parts(position):
            first = group.num_full_blocks(position)
            return {
                (table[first + part], 0): (-1, part, contents[position]) for part in range(group.kind.width)
            }

        assert not start or is_doomed or parts(start - 1).items() <= self.slots.items()
        for position in range(start, end):
            self.slots.update(dict.fromkeys(parts(position), "garbage") if is_doomed else parts(position))

    def slots_of(self, row, group, start, end):
        """Groups divide a block in different ways, so a block of one overwrites another's."""
        table, size = row.tables[group], self.groups[group].block_tokens
        return [(table[position // size], position % size) for position in range(start, end)]

    def read_block(self, block):
        size = max(group.block_tokens for group in self.groups)
        return [self.slots.get((block, offset)) for offset in range(size)]

    def write_block(self, block, content):
        for offset, value in enumerate(content):
            self.slots[block, offset] = value

    def cross_slots(self, row):
        if not row.prompt.cross:
            return []
        num_keys = row.prompt.num_cross_keys
        return [slot for index in self.cross_groups for slot in self.slots_of(row, index, 0, num_keys)]

    def check_budget(self, scheduled):
        """Only one span that cannot be split may go over."""
        num_rows = scheduled.num_rows(can_roll_back=self.can_roll_back)
        if num_rows - scheduled.num_held_rows > self.limits.token_budget:
            ((req_index, start, end),) = [
                (req_index, start, end)
                for req_index, start, end in scheduled.chunks
                if end - start > 1 and req_index not in self.checked  # whose accepted tokens are repeated
            ]
            spans = self.request_table[req_index].prompt.bidirectional_spans
            assert not self.limits.chunked_prefill or any(
                span.start <= start and span.end == end for span in spans
            )
