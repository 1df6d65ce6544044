"""The task `dpo`. A record is a pair, and takes two rows: all chosen ones come first."""

from collections import Counter

import torch

from fsdp_dp.job.data.fields import Record
from fsdp_dp.job.tasks.chats import DROPPED
from fsdp_dp.job.tasks.task import REFERENCE, UNANSWERED, Batch
from fsdp_dp.job.tasks.texts import CausalModelling


class Preferences(CausalModelling):
    """Tokens that both sides share add the same to each, and so nothing to the loss."""

    def collate(self, records: list[Record]) -> Batch:
        if "chosen" not in records[0]:  # the made-up record of `examine`
            return super().collate(records)
        inputs, targets = super().collate(_sides(records))
        if REFERENCE in records[0]:
            inputs[REFERENCE] = torch.tensor([own[REFERENCE] for own in records]).T.flatten()
        return inputs, targets

    def remarks(self, records: list[Record]) -> Counter[str]:
        found: Counter[str] = Counter()
        for record in records:
            sides = _sides([record])
            of_sides = super().remarks(sides)
            for remark in self._cut, DROPPED:
                found[remark] += of_sides[remark] > 0
            chosen, rejected = super().collate(sides)[1]
            found[UNANSWERED] += chosen.equal(rejected) and record["chosen"] != record["rejected"]
        return found


def _sides(records: list[Record]) -> list[Record]:
    return [own | own[side] for side in ("chosen", "rejected") for own in records]
