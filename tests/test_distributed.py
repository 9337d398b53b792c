"""ShardedIndex against one index of all the vectors: two gloo processes, and NCCL with one rank.

Starting processes is slow, so each set of ranks runs every scenario.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchpq
from nn.helpers import FIELDS, field_values
from ranks import run_ranks, serve_rank
from torchpq.distributed import ShardedIndex, exclude_index_buffers
from torchpq.nn import (
    FlatIndex,
    HammingIndex,
    IVFFlatIndex,
    IVFPQIndex,
    IVFSQIndex,
    PQIndex,
    SQIndex,
)

DIM, ROWS = 16, 600


class Ranks:
    """The same data on every rank, and this rank's uneven part of it."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.rank, self.last = device, dist.get_rank(), dist.get_world_size() - 1
        self.x = torch.randn(ROWS, DIM).to(device)
        self.mine = torch.arange(ROWS, device=device).tensor_split([150] * self.last)[self.rank]
        self.queries = torch.randn(2, 2, 5, DIM)[self.rank, :, : 3 + self.rank].to(device)

    def filled(self, index):
        """A sharded and a whole index of the same vectors."""
        whole = copy.deepcopy(index).to(self.device).fit(self.x)
        sharded = ShardedIndex(index.to(self.device)).fit(self.x[self.mine])
        values = [
            field_values(ids) if index.fields else None for ids in (self.mine, torch.arange(ROWS))
        ]
        added = sharded.add(self.x[self.mine], fields=values[0])
        assert_close(added, whole.add(self.x, fields=values[1])[self.mine])
        assert (sharded.ntotal, sharded.index.ntotal) == (ROWS, len(self.mine))
        return sharded, whole


def searches_and_gradients_match(ranks):
    for index in (
        PQIndex(DIM, 8, 4),
        PQIndex(DIM, 8, 4, metric="cosine", rotate=True),
        IVFPQIndex(DIM, 8, 8, 4, nprobe=3),
        IVFPQIndex(DIM, 8, 8, 4, nprobe=3, metric="ip"),
        IVFPQIndex(DIM, 8, 8, 4, nprobe=3, refine=2),
        IVFPQIndex(DIM, 8, 6, 4, nprobe=3, rotate_to=12),
        IVFSQIndex(DIM, 8, 4, nprobe=3, metric="cosine", refine=2, refine_bits=8),
        HammingIndex(DIM, refine=2),
        FlatIndex(DIM, metric="cosine"),
        IVFFlatIndex(DIM, 8, nprobe=3, dtype=torch.bfloat16),
        SQIndex(DIM, 4),
        IVFSQIndex(DIM, 8, nprobe=3, metric="ip"),
    ):
        sharded, whole = ranks.filled(index)
        seen = whole(ranks.queries, 3)[1]
        filters = {"allow": torch.arange(ranks.rank, ROWS, 50), "exclude": seen}
        for options in ({}, {"k": 20 + ranks.rank, **filters}):
            outcomes = []
            for module in (sharded, whole):
                module.requires_grad_(True).zero_grad()
                queries = ranks.queries.clone().requires_grad_()
                scores, ids = module(queries, **options)
                scores[ids >= 0].square().sum().backward()
                outcomes.append([scores, ids, queries.grad, *(p.grad for p in module.parameters())])
            assert_close(*outcomes, rtol=1e-4, atol=1e-4)
        asked = [0, -1, ROWS - 1], index.refine > 0 and ranks.rank == 0
        assert_close(sharded.reconstruct(*asked), whole.reconstruct(*asked))


def filters_and_ranges_match(ranks):
    shops = torch.arange(ranks.queries.size(1), device=ranks.device)
    for index, threshold in (
        (PQIndex(DIM, 6, 4, rotate_to=12, fields=FIELDS), 22),
        (IVFSQIndex(DIM, 8, 4, metric="cosine", nprobe=2, refine=2, fields=FIELDS), 0.1),
        (IVFFlatIndex(DIM, 8, metric="ip", nprobe=2, fields=FIELDS), shops),
        (HammingIndex(DIM, refine=2, fields=FIELDS), 1.5),
    ):
        sharded, whole = ranks.filled(index)
        where = {"shop !=": shops, "price <=": 20.0 + ranks.rank, "id not in": [3, 599]}
        allow = torch.arange(0, ROWS, 2).expand(2, 1, -1) + torch.arange(2).view(2, 1, 1)
        # Where few rows pass, all lists are probed however the rows are shared out.
        few = {"where": {"shop ==": shops, "tags has_all": 6}, "allow": torch.ones(400).bool()}
        for method, options in (
            ("forward", {"where": where, "allow": allow, "nprobe": 8}),
            ("forward", few),
            ("range_search", {"threshold": threshold, "where": where, "exclude": allow}),
            ("range_search", {"threshold": threshold, "nprobe": 5, "limit": 7 + 40 * ranks.rank}),
        ):
            outcomes = []
            for module in (sharded, whole):
                module.requires_grad_(True).zero_grad()
                queries = ranks.queries.clone().requires_grad_()
                *found, scores, ids = getattr(module, method)(queries, **options)
                scores[ids >= 0].square().sum().backward()
                gradients = [queries.grad, *(p.grad for p in module.parameters())]
                outcomes.append([*found, scores, ids, *gradients])
            assert (ids >= 0).sum() > 30
            assert_close(*outcomes, rtol=1e-4, atol=1e-3)
    none = ranks.queries[: 0 if ranks.rank else 2]
    assert_close(sharded.range_search(none, 1e9), whole.range_search(none, 1e9))


def fields_reach_other_ranks(ranks):
    sharded, whole = ranks.filled(FlatIndex(DIM, fields=FIELDS))
    is_culprit, own = ranks.rank == ranks.last, [[ROWS - 1 - ranks.rank, -1, ranks.rank]]
    sharded.set_fields(own, {"price": [[-0.0, 1, 2 + ranks.rank]], "shop": 9})
    for rank in range(ranks.last + 1):
        whole.set_fields([ROWS - 1 - rank, rank], {"price": [-0.0, 2 + rank], "shop": 9})
    failures = {
        "id 999 is not": lambda: sharded.set_fields(
            [ranks.rank, 999 * is_culprit - 1 + is_culprit], {"shop": 1}
        ),
        "'shop' has the value": lambda: sharded.set_fields([ranks.rank], {"shop": is_culprit / 2}),
        "must be distinct": lambda: sharded.set_fields([5] * (2 - ranks.last), {"shop": 1}),
        "'shop' is missing": lambda: sharded.add(
            ranks.x[0], fields=None if is_culprit else dict.fromkeys(FIELDS, 1)
        ),
        "unknown field 'size'": lambda: sharded(
            ranks.x[0], where={"size ==": 1} if is_culprit else None
        ),
    }
    for message, call in failures.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    asked = torch.arange(-1, ROWS - ranks.rank)
    assert_close(sharded.get_fields(asked), whole.get_fields(asked), rtol=0, atol=0)
    assert sharded.ntotal == ROWS


def hamming_distances_match(ranks):
    sharded, whole = ranks.filled(HammingIndex(DIM))
    assert_close(sharded(ranks.queries, ROWS + 2), whole(ranks.queries, ROWS + 2))
    assert_close(sharded.range_search(ranks.queries, 4), whole.range_search(ranks.queries, 4))
    assert_close(sharded.reconstruct([0, -1, ROWS - 1]), whole.reconstruct([0, -1, ROWS - 1]))


def shards_must_agree_on_their_settings(ranks):
    if ranks.last > 0:
        with pytest.raises(ValueError, match=r"'m': 4.* rank 1 .*'m': 8"):
            ShardedIndex(PQIndex(DIM, 4 + 4 * ranks.rank)).fit(ranks.x)


def a_rank_may_bring_nothing(ranks, refine=0):
    x = ranks.x if ranks.rank == ranks.last else ranks.x[:0]
    sharded, whole = (
        ShardedIndex(PQIndex(DIM, 8, 4, refine=refine)),
        PQIndex(DIM, 8, 4, refine=refine),
    )
    for index, rows in ((sharded, x), (whole, ranks.x)):
        index.to(ranks.device).fit(rows).add(rows)
    queries = ranks.queries[: 0 if ranks.rank else 2].half()
    assert_close(sharded(queries), whole(queries))
    for queries, k in ((ranks.x[0], 3), (ranks.x[:2] * torch.nan, 3), (ranks.x[:2], 0)):
        assert_close(sharded(queries, k), whole(queries, k))
    assert_close(sharded(ranks.x[:2], 3000), whole(ranks.x[:2], 3000))


def updates_reach_other_ranks(ranks):
    sharded, whole = ranks.filled(IVFPQIndex(DIM, 8, 8, 4))
    sharded.nprobe = whole.nprobe = 2
    replaced = torch.tensor([ROWS - 1, 0], device=ranks.device)[: ranks.last + 1]
    sharded.add(-ranks.x[replaced[ranks.rank]], replaced[ranks.rank], replace=True)
    whole.add(-ranks.x[replaced], replaced, replace=True)
    gone = [5, 400, 10**6]
    assert sharded.remove(gone if ranks.rank == 0 else []) == whole.remove(gone) == 2
    assert_close(sharded(ranks.queries), whole(ranks.queries))
    asked = [0, -1, ROWS - 1, 7 + ranks.rank]
    assert_close(sharded.reconstruct(asked), whole.reconstruct(asked))
    assert_close(sharded.ids.sort().values, whole.ids.sort().values)
    asked = torch.arange(-1, ROWS + 2).repeat(ranks.rank, 1)
    assert_close(sharded.contains(asked), whole.contains(asked))
    sharded.shrink()
    assert sharded.index._storage.ids.rows.numel() == sharded.index.ntotal + 1
    assert_close(sharded(ranks.queries), whole(ranks.queries))
    assert sharded.add(ranks.x[:1]).tolist() == [ROWS + ranks.rank]
    sharded.reset()
    assert sharded.add(ranks.x[:1]).tolist() == [ranks.rank]


def a_failure_on_one_rank_raises_on_all_and_changes_nothing(ranks):
    sharded, whole = ranks.filled(PQIndex(DIM, 8, 4))
    is_culprit, row, own_id = ranks.rank == ranks.last, ranks.x[:1], [1000 + ranks.rank]
    for message, call in {
        "not finite": lambda: sharded.add(row / (not is_culprit), [ranks.rank], replace=True),
        "id 3 is already": lambda: sharded.add(row, [3] if is_culprit else own_id),
        "2000 repeats": lambda: sharded.add(ranks.x[:2], [2000, own_id[0] if ranks.last else 2000]),
        r"\[..., 16\]": lambda: sharded(row[:, is_culprit:]),
        "id 999 is not": lambda: sharded.reconstruct([999 if is_culprit else 0]),
        "must hold int64": lambda: sharded.contains([0.5 if is_culprit else 0]),
        "reset": lambda: sharded.fit(ranks.x),
    }.items():
        # A rank that finds the fault itself raises its own error, and the others a RuntimeError.
        finders = {
            "id 3 is already": [0],
            "2000 repeats": [0, 1],
            r"\[..., 16\]": [0, 1],
            "reset": [],
        }
        finds = ranks.rank in finders.get(message, [ranks.last])
        own = TypeError if message == "must hold int64" else ValueError
        with pytest.raises(own if finds else RuntimeError, match=message):
            call()
        assert sharded.ntotal == ROWS
        assert_close(sharded(ranks.x[:4]), whole(ranks.x[:4]))


class Retriever(torch.nn.Module):
    def __init__(self, memory):
        super().__init__()
        torch.manual_seed(1)
        self.encoder, self.memory = torch.nn.Linear(DIM, DIM), memory

    def forward(self, x):
        return self.memory(self.encoder(x))[0].mean()


def training_under_ddp_matches_one_process(ranks):
    sharded, whole = ranks.filled(IVFPQIndex(DIM, 8, 8, 4))
    model, single = (Retriever(m).to(ranks.device).requires_grad_() for m in (sharded, whole))
    exclude_index_buffers(model)
    batches = ranks.x[:8].view(ranks.last + 1, -1, DIM)
    for module, batch in ((DistributedDataParallel(model), batches[ranks.rank]), (single, batches)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            module(batch).backward()
            optimizer.step()
    assert_close(list(model.parameters()), list(single.parameters()))
    assert_close(sharded.index.state_dict()["ids"].sort().values, ranks.mine)


def ddp_leaves_separately_fitted_indexes_alone(ranks):
    index = IVFPQIndex(DIM, 8, 8, 4).to(ranks.device).fit(ranks.x[ranks.mine])
    index.add(ranks.x[ranks.mine])
    before, model = copy.deepcopy(index.state_dict()), Retriever(index).to(ranks.device)
    exclude_index_buffers(model)
    DistributedDataParallel(model)(ranks.queries).backward()
    assert_close(index.state_dict(), before, rtol=0, atol=0)


def copies_share_the_group(ranks):
    group = dist.new_group()
    sharded = ShardedIndex(PQIndex(DIM, 8, 4).to(ranks.device), group).fit(ranks.x[ranks.mine])
    sharded.add(ranks.x[ranks.mine])
    twin = copy.deepcopy(torch.nn.Sequential(sharded))[0]
    assert twin.group is group
    assert_close(twin(ranks.queries), sharded(ranks.queries))
    assert (twin.remove([0]), twin.ntotal, sharded.ntotal) == (1, ROWS - 1, ROWS)


def a_dtensor_is_its_full_tensor(ranks):
    mesh = init_device_mesh(ranks.device, (ranks.last + 1,))
    table, ids = (distribute_tensor(x, mesh, [Shard(0)]) for x in (ranks.x, torch.arange(ROWS) * 2))
    for make in (lambda: IVFPQIndex(DIM, 8, 8, 4), lambda: HammingIndex(DIM)):
        index, whole = (make().to(ranks.device).fit(x) for x in (table, ranks.x))
        assert_close(index.add(table, ids), whole.add(ranks.x, ids.full_tensor()))
        assert_close((index.state_dict(), index(table)), (whole.state_dict(), whole(ranks.x)))
    sharded = ShardedIndex(PQIndex(DIM, 8, 4).to(ranks.device)).fit(table)
    assert len(sharded.add(table)) == ROWS
    assert_close(torchpq.kmeans(table, 4), torchpq.kmeans(ranks.x, 4))


def every_scenario(device):
    for scenario in (
        searches_and_gradients_match,
        filters_and_ranges_match,
        fields_reach_other_ranks,
        hamming_distances_match,
        shards_must_agree_on_their_settings,
        a_rank_may_bring_nothing,
        lambda ranks: a_rank_may_bring_nothing(ranks, refine=2),
        updates_reach_other_ranks,
        a_failure_on_one_rank_raises_on_all_and_changes_nothing,
        training_under_ddp_matches_one_process,
        ddp_leaves_separately_fitted_indexes_alone,
        copies_share_the_group,
        a_dtensor_is_its_full_tensor,
    ):
        scenario(Ranks(device))


@pytest.mark.parametrize(
    ("backend_name", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.cuda)]
)
def test_sharded_index(backend_name, ranks):
    run_ranks(every_scenario, ranks, backend_name)


if __name__ == "__main__":
    serve_rank(globals())
