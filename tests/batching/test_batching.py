"""Planning a step: the order of rows, prefix trees, attention passes and micro-batches."""

from collections import Counter

import numpy as np
import pytest
from tiny import awkward_rows, book_rows, trace_rows, tree_rows

from finetune.batching.blocks import AttentionPass, Ranges, attention_passes
from finetune.batching.order import Order, WholeOrder
from finetune.batching.step import Planner
from finetune.batching.trees import lay_out, sort_documents
from finetune.config.layout import Layout
from finetune.data.groups import find_groups, groups_by_tokens


def plan(rows, ranks=1, sequence=1, budget=10**6, share=True):
    planner = Planner(Layout(ranks, sequence, 1, 1, len(rows)), budget, share, 1e-3)
    rows = [[(ids.astype(np.int32), mask & (np.arange(len(ids)) > 0)) for ids, mask in row] for row in rows]
    return [planner.plan(rows, True, rank) for rank in range(ranks)]


def chunks_of(step):
    return [chunk for batch in step.micro_batches for chunk in batch.chunks]


def whole(ids):
    return ids, np.ones(len(ids), bool)


def test_a_book_is_computed_once():
    rows = book_rows(1, 16, 4096)
    work = plan(rows)[0].work
    assert work.computed_tokens == work.tokens - 15 * 4096
    assert plan(rows, share=False)[0].work.computed_tokens == work.tokens


@pytest.mark.parametrize(("count", "length", "shared"), [(2, 20, False), (8, 20, True), (2, 64, True), (500, 1, False)])
def test_a_prefix_is_shared_if_all_that_it_saves_is_worth_a_block(count, length, shared):
    rows = [[whole(np.r_[[7] * length, n + 10, np.arange(99)])] for n in range(count)]
    (step,) = plan(rows)
    assert step.work.tokens - step.work.computed_tokens == (length * (count - 1) if shared else 0)
    assert len(step.micro_batches[0].chunks[0].passes) == 1 + shared


@pytest.mark.parametrize(("turns", "passes"), [(1, 0), (30, 5), (200, 8), (1000, 10), (2000, 11)])
def test_a_split_trace_costs_its_distinct_tokens_in_few_passes(turns, passes):
    rows = trace_rows(turns, said=3 if turns > 30 else 20, thought=4)
    (step,) = plan(rows)
    assert len(step.micro_batches[0].chunks[0].passes) == 1 + passes
    assert (
        sum(
            part.take.size
            for p in step.micro_batches[0].chunks[0].passes
            for part in (p.queries, p.keys)
            if not isinstance(part.take, slice)
        )
        <= passes * step.work.computed_tokens
    )
    if turns <= 30:
        distinct = {tuple(ids[:end]) for ((ids, _),) in rows for end in range(1, len(ids) + 1)}
        assert len(distinct) <= step.work.computed_tokens < 1.05 * len(distinct)
    (tight, _) = plan(rows, ranks=2, budget=step.work.computed_tokens * 3 // 4)
    assert tight.work.computed_tokens < 3 * step.work.computed_tokens


def test_a_book_with_its_claims_takes_one_pass():
    assert len(plan(book_rows(3, 16, 500))[0].micro_batches[0].chunks[0].passes) == 2


@pytest.mark.parametrize("seed", range(60))
def test_the_passes_cover_what_each_token_may_see_exactly_once(seed):
    documents = [ids for ((ids, _),) in tree_rows(seed, count=2 + seed, longest=4)]
    order, shared = sort_documents(documents)
    documents = [documents[i] for i in order]
    nodes = lay_out([len(ids) for ids in documents], shared)
    prefixes = [
        tuple(ids[: end + 1]) for ids, taken in zip(documents, shared, strict=True) for end in range(taken, len(ids))
    ]
    wanted = np.array([[query[: len(key)] == key for key in prefixes] for query in prefixes])
    for some in (None, np.unique(np.random.default_rng(seed).integers(0, len(prefixes), 5))):
        (attending, passes), found = attention_passes(nodes, some), np.zeros(wanted.shape, int)
        assert len(passes) <= 3 + np.log2(len(nodes))
        for each in passes:
            queries, keys = attending[each.queries.take], np.arange(len(prefixes))[each.keys.take]
            assert len(set(queries)) == len(queries) and len(set(keys)) == len(keys)
            for q, k in zip(
                np.split(queries, each.queries.offsets[1:-1]), np.split(keys, each.keys.offsets[1:-1]), strict=True
            ):
                found[np.ix_(q, k)] += np.tri(len(q), dtype=int) if each.causal else 1
        assert np.array_equal(found[attending], wanted[attending])


def test_kernel_calls_do_not_grow_with_documents():
    random = np.random.default_rng(0)
    system = random.integers(0, 300, 100)
    row = [(np.r_[system, random.integers(0, 300, 30)], np.arange(130) % 4 == 0) for _ in range(2000)]
    (batch,) = chunks_of(plan([row])[0])
    assert len(batch.passes) == 2 and len(batch.last_passes) == 3


def test_a_large_tree_splits_between_books_and_a_long_document_runs_alone():
    rows = [*book_rows(2, 8, 500), [whole(np.arange(2000))]]
    (step,) = plan(rows, budget=800)
    sizes = sorted(len(batch.ids) for batch in chunks_of(step))
    assert len(sizes) == 3 and sizes[1] <= 800 and sizes[2] == 2000
    (tight,) = plan(rows[:8], budget=600)
    assert len(tight.micro_batches) > 1 and all(len(batch.ids) <= 600 for batch in chunks_of(tight))


def test_ranks_are_balanced_even_when_all_is_one_tree():
    random = np.random.default_rng(0)
    system = random.integers(0, 300, 100)
    steps = plan(
        [[whole(np.r_[system, random.integers(0, 300, random.integers(50, 400))])] for _ in range(200)], ranks=4
    )
    loads = [sum(len(batch.ids) for batch in chunks_of(step)) for step in steps]
    assert max(loads) < 1.15 * min(loads)


@pytest.mark.parametrize("seed", range(40))
def test_every_target_is_weighed_once_on_any_layout(seed):
    sequence, data = 1 + seed % 3, 1 + seed % 4
    rows = awkward_rows(seed)
    steps = plan(rows, sequence * data, sequence, budget=200 + 20 * seed)
    assert len({len(step.micro_batches) for step in steps}) == 1
    found, wanted = Counter(), Counter()
    for batch in (batch for step in steps for batch in chunks_of(step)):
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
        AttentionPass(Ranges.of(np.array([0]), np.array([2])), Ranges.of(np.array([0]), np.array([5])), causal=True)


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


@pytest.mark.parametrize(("batch", "group", "count"), [(8, 8, 60), (1, 2, 60), (5, 1, 150), (16, 16, 25)])
def test_units_are_never_parted(batch, group, count):
    units = np.repeat(np.arange(12), [1, 1, 2, 3, 3, 4, 5, 5, 6, 8, 10, 12])
    order = WholeOrder([units // 2], [units], [count], batch, group, seed=3)
    epochs = [[order.rows(e * order.steps_per_epoch + s) for s in range(order.steps_per_epoch)] for e in range(4)]
    for steps in epochs:
        for step in steps:
            sizes = Counter(units[row] for _, row in step)
            assert (
                all(size % (units == unit).sum() == 0 for unit, size in sizes.items()) and len(step) <= order.most_rows
            )
        assert count != 60 or sorted(row for step in steps for _, row in step) == list(range(60))
    assert epochs[0] != epochs[1] and len({row for steps in epochs for step in steps for _, row in step}) == 60


def test_groups_are_books_not_system_prompts():
    random = np.random.default_rng(0)
    system, books = random.integers(0, 999, 500), random.integers(0, 999, (2, 3500))
    tails = (0, 10), (1, 90), (0, 97), (1, 3000), (0, 300)  # lengths on both sides of a rung
    documents = [*(np.r_[system, books[book], random.integers(0, 999, tail)] for book, tail in tails), system[:30]]
    assert groups_by_tokens(documents).tolist() == [0, 1, 0, 1, 0, 5]
    assert find_groups(documents.__getitem__, np.ones(6), np.zeros(6, int))[0].tolist() == [0, 1, 0, 1, 0, 5]
