"""Random lives of each index, held against a dictionary from id to vector."""

import copy
import io

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nn.helpers import (
    FIELDS,
    assert_ranges_right,
    assert_searches_right,
    field_values,
    fitted_with_fields,
    lists_in,
    thresholds_at,
    vectors,
)
from nn.strategies import VALUES, filters

SEEDS = st.integers(0, 1000)
IDS = st.lists(st.integers(0, 150) | st.sampled_from([10**6, 2**62]), max_size=40, unique=True)


def rows_by_id(index):
    """All that the index holds for each id."""
    state = index.state_dict()
    columns = [state[key].tolist() for key in ("codes", "vectors", "vector_scales") if key in state]
    if "centroids" in state:
        columns.append(lists_in(state).tolist())
    return dict(zip(state["ids"].tolist(), zip(*columns, strict=True), strict=True))


class Life(RuleBasedStateMachine):
    def __init__(self, kind, device):
        super().__init__()
        self.home, self.device = device, device
        self.index, self.model, self.next_id = fitted_with_fields(kind, device), {}, 0
        self.fields = {}  # by id, a dictionary of each

    def remember(self, x, ids, fields):
        alone = copy.deepcopy(self.index)
        alone.reset()
        alone.add(x, ids, fields=fields)
        for place, own in enumerate(ids):
            self.fields[own] = {name: values[place].item() for name, values in fields.items()}
        self.model |= rows_by_id(alone)
        self.next_id = max([self.next_id, *(own + 1 for own in ids)])

    @rule(count=st.integers(0, 80), seed=SEEDS, clustered=st.booleans())
    def add(self, count, seed, clustered):
        x = vectors(count, seed) * (0.05 if clustered else 1) + vectors(1, seed)
        ids = list(range(self.next_id, self.next_id + count))
        fields = field_values(torch.arange(count) + seed)
        assert self.index.add(x, fields=fields).tolist() == ids
        self.remember(x, ids, fields)

    @rule(ids=IDS, seed=SEEDS, replace=st.booleans())
    def add_own_ids(self, ids, seed, replace):
        x, fields = vectors(len(ids), seed), field_values(torch.arange(len(ids)) + seed)
        if not replace and self.model.keys() & ids:
            with pytest.raises(ValueError, match="already in the index"):
                self.index.add(x, ids, fields=fields)
        else:
            self.index.add(x, ids, replace, fields=fields)
            self.remember(x, ids, fields)

    @rule(ids=IDS, stride=st.integers(1, 8))
    def remove(self, ids, stride):
        ids = [*ids, *list(self.model)[::stride], -1]
        assert self.index.remove(ids) == len(self.model.keys() & ids)
        self.model = {own: row for own, row in self.model.items() if own not in ids}

    @rule()
    def reset(self):
        self.index.reset()
        self.model, self.next_id = {}, 0

    @rule(ids=IDS, name=st.sampled_from(list(FIELDS)), data=st.data(), only_held=st.booleans())
    def set_fields(self, ids, name, data, only_held):
        ids = [own for own in ids if own in self.model or not only_held]
        values = [data.draw(VALUES[name].filter(lambda value: value == value)) for _ in ids]
        if set(ids) - self.model.keys():
            with pytest.raises(ValueError, match="is not in the index"):
                self.index.set_fields(ids, {name: values})
        else:
            self.index.set_fields(ids, {name: values})
            for own, value in zip(ids, values, strict=True):
                self.fields[own][name] = value

    @rule(stride=st.integers(1, 8))
    def get_fields(self, stride):
        ids = list(self.model)[::stride]
        for name, values in self.index.get_fields(ids).items():
            assert values.tolist() == [self.fields[own][name] for own in ids]

    def drawn_filters(self, data):
        return data.draw(filters(2, torch.tensor([*self.model], dtype=int, device=self.device)))

    @rule(seed=SEEDS, k=st.integers(0, 30), data=st.data())
    def search(self, seed, k, data):
        queries = vectors(2, seed, self.device)
        assert_searches_right(self.index, queries, k, **self.drawn_filters(data))

    @rule(seed=SEEDS, limit=st.none() | st.integers(0, 50), data=st.data())
    def range_search(self, seed, limit, data):
        queries, count = vectors(2, seed, self.device), len(self.model)
        thresholds = thresholds_at(self.index, queries, seed % count) if count else 1
        assert_ranges_right(
            self.index, queries, thresholds, **self.drawn_filters(data), limit=limit
        )

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        torch.save(self.index.state_dict(), file)
        file.seek(0)
        self.index = type(self.index)(**self.index._settings()).to(self.device)
        self.index.load_state_dict(torch.load(file, weights_only=True))

    @rule()
    def move(self):
        self.device = self.home if self.device == "cpu" else "cpu"
        self.index = copy.deepcopy(self.index).to(self.device, torch.float16)

    @invariant()
    def holds_what_the_dictionary_does(self):
        assert self.index.ntotal == len(self.model)
        assert rows_by_id(self.index) == self.model
        # From the state, as get_fields would keep the id map built at all times.
        state = self.index.state_dict()
        for name in FIELDS:
            expected = [self.fields[own][name] for own in state["ids"].tolist()]
            assert state[f"field_{name}"].tolist() == expected


@pytest.mark.parametrize("kind", ["flat", "ivf-ip", "ivf-rotate-refine", "hamming"])
def test_an_index_behaves_like_a_dictionary(kind, device):
    quick = settings(
        max_examples=25 if device == "cpu" else 5,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Life(kind, device), settings=quick)
