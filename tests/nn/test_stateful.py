"""Random lives of each index, held against a dictionary from id to vector."""

import copy
import io

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nn.helpers import MAKERS, assert_searches_right, fitted, lists_in, vectors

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
        self.kind, self.home, self.device = kind, device, device
        self.index, self.model, self.next_id = fitted(kind, device), {}, 0

    def remember(self, x, ids):
        alone = copy.deepcopy(self.index)
        alone.reset()
        alone.add(x, ids)
        self.model |= rows_by_id(alone)
        self.next_id = max([self.next_id, *(own + 1 for own in ids)])

    @rule(count=st.integers(0, 80), seed=SEEDS, clustered=st.booleans())
    def add(self, count, seed, clustered):
        x = vectors(count, seed) * (0.05 if clustered else 1) + vectors(1, seed)
        ids = list(range(self.next_id, self.next_id + count))
        assert self.index.add(x).tolist() == ids
        self.remember(x, ids)

    @rule(ids=IDS, seed=SEEDS, replace=st.booleans())
    def add_own_ids(self, ids, seed, replace):
        x = vectors(len(ids), seed)
        if not replace and self.model.keys() & ids:
            with pytest.raises(ValueError, match="already in the index"):
                self.index.add(x, ids)
        else:
            self.index.add(x, ids, replace)
            self.remember(x, ids)

    @rule(ids=IDS, stride=st.integers(1, 8))
    def remove(self, ids, stride):
        ids = [*ids, *list(self.model)[::stride], -1]
        assert self.index.remove(ids) == len(self.model.keys() & ids)
        self.model = {own: row for own, row in self.model.items() if own not in ids}

    @rule()
    def reset(self):
        self.index.reset()
        self.model, self.next_id = {}, 0

    @rule(seed=SEEDS, k=st.integers(0, 30), allow=st.none() | IDS, exclude=st.none() | IDS)
    def search(self, seed, k, allow, exclude):
        filters = [
            None if ids is None else torch.tensor(ids, dtype=torch.int64, device=self.device)
            for ids in (allow, exclude)
        ]
        assert_searches_right(self.index, vectors(2, seed, self.device), k, *filters)

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        torch.save(self.index.state_dict(), file)
        file.seek(0)
        self.index = MAKERS[self.kind]().to(self.device)
        self.index.load_state_dict(torch.load(file, weights_only=True))

    @rule()
    def move(self):
        self.device = self.home if self.device == "cpu" else "cpu"
        self.index = copy.deepcopy(self.index).to(self.device, torch.float16)

    @invariant()
    def holds_what_the_dictionary_does(self):
        assert self.index.ntotal == len(self.model)
        assert rows_by_id(self.index) == self.model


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
