from itertools import islice

import pytest

from data_utils.steps import Split, StepSource


class ElevenGroups:
    def __len__(self):
        return 11

    def counts(self, indices):
        return {"chosen_tokens": sum(index + 1 for index in indices)}


DATASET = ElevenGroups()


def first_steps(split, seed=0, count=6, position=0):
    source = StepSource(DATASET, 4, seed, split)
    source.load_state_dict({"position": position})
    return list(islice(source, count))


def indices(step):
    return [index for micro_batch in step.plan for index in micro_batch]


def test_each_epoch_has_every_group_once_in_a_new_order():
    steps = [indices(step) for step in first_steps(Split(2))]
    assert [len(step) for step in steps] == [4, 4, 3, 4, 4, 3]
    first, second = ([index for step in epoch for index in step] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(11))
    assert first != second
    assert steps != [indices(step) for step in first_steps(Split(2), seed=1)]


@pytest.mark.parametrize(("batch_size", "ranks"), [(1, 1), (2, 2), (1, 2), (1, 4)])
def test_the_split_changes_neither_a_steps_groups_nor_its_counts(batch_size, ranks):
    by_rank = [first_steps(Split(batch_size, rank, ranks)) for rank in range(ranks)]
    for whole, *shares in zip(first_steps(Split(4)), *by_rank, strict=True):
        assert sorted(index for share in shares for index in indices(share)) == sorted(indices(whole))
        assert len({len(share) for share in shares}) == 1, "ranks run equally many micro-batches"
        assert all(share.counts == whole.counts for share in shares)
        assert whole.counts["chosen_tokens"] == sum(index + 1 for index in indices(whole))


@pytest.mark.parametrize("position", range(1, 6))
def test_a_source_resumes_at_any_step(position):
    assert first_steps(Split(2), count=6 - position, position=position) == first_steps(Split(2))[position:]
