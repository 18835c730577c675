from collections import Counter

import numpy as np
import pytest
from tiny import awkward_rows, book_rows

from finetune.batching.blocks import Pass, Ranges
from finetune.batching.order import Order
from finetune.batching.step import Planner
from finetune.batching.trees import MAX_DEPTH
from finetune.config.layout import Layout
from finetune.data.groups import Grouper, prefix_marks


def plan(rows, ranks=1, sequence=1, budget=10**6, share=True):
    planner = Planner(Layout(ranks, sequence, 1, 1, len(rows)), budget, share, 1e-3)
    rows = [[(ids.astype(np.int32), mask & (np.arange(len(ids)) > 0)) for ids, mask in row] for row in rows]
    return [planner.plan(rows, True, rank) for rank in range(ranks)]


def whole(ids):
    return ids, np.ones(len(ids), bool)


def test_a_book_is_computed_once():
    rows = book_rows(1, 16, 4096)
    work = plan(rows)[0].work
    assert work.computed_tokens == work.tokens - 15 * 4096
    assert plan(rows, share=False)[0].work.computed_tokens == work.tokens


def test_a_short_system_prompt_is_not_worth_a_block():
    (step,) = plan(book_rows(1, 8, 20))
    assert step.work.computed_tokens == step.work.tokens and len(step.micro_batches[0].passes) == 1


def test_depth_is_capped_and_the_book_stays_shared():
    book = np.random.default_rng(0).integers(1, 300, 6000)
    rows = [[whole(np.r_[book[:cut], 0])] for cut in (*range(70, 900, 70), 6000, 6000)]
    (step,) = plan(rows)
    assert len(step.micro_batches[0].passes) <= 1 + MAX_DEPTH
    assert step.work.computed_tokens < step.work.tokens - 6000


def test_kernel_calls_do_not_grow_with_documents():
    random = np.random.default_rng(0)
    system = random.integers(0, 300, 100)
    row = [(np.r_[system, random.integers(0, 300, 30)], np.arange(130) % 4 == 0) for _ in range(2000)]
    (batch,) = plan([row])[0].micro_batches
    assert len(batch.passes) == 2 and len(batch.last_passes) == 3


def test_a_large_tree_splits_between_books_and_a_long_document_runs_alone():
    rows = [*book_rows(2, 8, 500), [whole(np.arange(2000))]]
    (step,) = plan(rows, budget=800)
    sizes = sorted(len(batch.ids) for batch in step.micro_batches)
    assert len(sizes) == 3 and sizes[1] <= 800 and sizes[2] == 2000
    (tight,) = plan(rows[:8], budget=600)
    assert len(tight.micro_batches) > 1 and all(len(batch.ids) <= 600 for batch in tight.micro_batches)


def test_ranks_are_balanced_even_when_all_is_one_tree():
    random = np.random.default_rng(0)
    system = random.integers(0, 300, 100)
    steps = plan(
        [[whole(np.r_[system, random.integers(0, 300, random.integers(50, 400))])] for _ in range(200)], ranks=4
    )
    loads = [sum(len(batch.ids) for batch in step.micro_batches) for step in steps]
    assert max(loads) < 1.15 * min(loads)


@pytest.mark.parametrize("seed", range(40))
def test_every_target_is_weighed_once_on_any_layout(seed):
    sequence, data = 1 + seed % 3, 1 + seed % 4
    rows = awkward_rows(seed)
    steps = plan(rows, sequence * data, sequence, budget=200 + 20 * seed)
    assert len({len(step.micro_batches) for step in steps}) == 1
    found, wanted = Counter(), Counter()
    for batch in (batch for step in steps for batch in step.micro_batches):
        at = batch.queries[batch.predicting[batch.sources]]
        for *key, weight in zip(batch.positions[at], batch.ids[at], batch.labels, batch.weights, strict=True):
            found[tuple(key)] += round(weight * steps[0].work.targets)
    for ids, mask in (document for row in rows for document in row):
        wanted.update((p, ids[p], ids[p + 1]) for p in np.flatnonzero(mask[1:]))
    assert +found == wanted


def test_blocks_are_square_and_never_empty():
    with pytest.raises(AssertionError, match="empty"):
        Ranges.of(np.array([0, 4]), np.array([4, 4]))
    with pytest.raises(AssertionError, match="square"):
        Pass(Ranges.of(np.array([0]), np.array([2])), Ranges.of(np.array([0]), np.array([5])), causal=True)


@pytest.mark.parametrize(("batch", "group"), [(7, 1), (8, 4), (6, 4), (3, 8), (16, 16)])
def test_an_epoch_visits_each_row_once(batch, group):
    books = np.repeat(np.arange(9), [1, 3, 5, 8, 9, 12, 17, 24, 22])
    order = Order([books], [len(books)], batch, group, seed=1)
    epochs = [[order.rows(e * order.steps_per_epoch + s) for s in range(order.steps_per_epoch)] for e in (1, 0)]
    for steps in epochs:
        assert sorted(row for step in steps for _, row in step) == list(range(101))
        assert [len(step) for step in steps] == [batch] * (101 // batch) + [101 % batch]
    assert epochs[0] != epochs[1]
    assert (
        Order([books], [101], batch, group, seed=1).rows(2)
        == epochs[1][2]
        != Order([books], [101], batch, group, seed=2).rows(2)
    )


def test_groups_stay_whole_and_remainders_share_steps():
    books = np.repeat(np.arange(10), 20)
    order = Order([books], [200], 16, 8, seed=0)
    sizes = [n for s in range(order.steps_per_epoch) for n in Counter(books[row] for _, row in order.rows(s)).values()]
    assert all(n % 4 == 0 for n in sizes) and len(sizes) <= 30


def test_a_part_of_a_dataset_moves_on_each_epoch():
    order = Order([np.arange(12), np.arange(3)], [4, 7], 11, 1, seed=0)
    visits = Counter(pair for epoch in range(3) for pair in order.rows(epoch))
    assert visits == {**{(0, row): 1 for row in range(12)}, **{(1, row): 7 for row in range(3)}}


def test_groups_are_books_not_system_prompts():
    random, grouper = np.random.default_rng(0), Grouper()
    system, books = random.integers(0, 999, 500), random.integers(0, 999, (2, 3500))
    for book, tail in ((0, 10), (1, 90), (0, 97), (1, 3000), (0, 300)):  # lengths on both sides of a rung
        grouper.add(prefix_marks(np.r_[system, books[book], random.integers(0, 999, tail)]))
    grouper.add(prefix_marks(system[:30]))
    assert grouper.groups().tolist() == [0, 1, 0, 1, 0, 5]
