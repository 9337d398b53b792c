"""The ops on an index's storage, against lists and dictionaries."""

import pytest
import torch
from torch.testing import assert_close

from leaks import assert_no_leak
from ops.inputs import shifted, strided
from ops.samples import STORAGE_OPS

ops = torch.ops.torchpq
IDS = {
    "dense": lambda count: torch.randperm(count),
    "strided": lambda count: torch.arange(count) << 40,
    "hashes": lambda count: 2**63 - 1 - torch.randint(2**63 - 1, (count,)),
}
every_size = pytest.mark.parametrize(
    ("nlist", "count"), [(1, 0), (1, 1), (1, 700), (5, 1), (37, 300), (700, 3000)]
)


def mapped(held, slots, dtype=torch.int32):
    id_map = held.new_full([slots], -1, dtype=dtype)
    ops._map_ids(id_map, held)
    return id_map


def assert_finds(ids, held, id_map):
    row_of = {it: row for row, it in enumerate(held.tolist()) if it >= 0}
    wanted = [row_of.get(it, -1) for it in ids.tolist()]
    padding = ids.tolist().count(-1)
    rows, misses = ops._find_ids(ids.to(held.device), held, id_map)
    assert rows.tolist() == wanted
    assert misses.tolist() == [padding, wanted.count(-1) - padding]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("slots", [400, 1000], ids=["full", "roomy"])
@pytest.mark.parametrize("kind", IDS)
def test_find_ids(kind, slots, dtype, device):
    ids = IDS[kind](600)
    held = ids.masked_fill(torch.arange(600) % 3 == 0, -1).to(device)
    id_map = mapped(held, slots, dtype)
    assert_finds(torch.cat([ids, torch.tensor([-1, -2, -1, -(2**63), 2**63 - 1])]), held, id_map)
    assert_finds(ids[:0], held, id_map)
    assert ops._find_ids(held.view(2, -1, 3), held, id_map)[0].shape == (2, 100, 3)


@pytest.mark.parametrize("kind", IDS)
def test_ids_of_any_pattern_scatter(kind, device):
    id_map = mapped(IDS[kind](20_000).to(device), 40_000)
    assert (id_map < 0).nonzero().flatten().diff().max() < 100


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_map_follows_every_write(dtype, device):
    """Far more ids than there are slots, so that erased ones must be taken again."""
    pool, held = IDS["hashes"](900), torch.full([300], -1, device=device)
    id_map = mapped(held, 400, dtype)
    for step in range(40):
        rows = torch.randperm(300, device=device)[:100]
        free = pool[~torch.isin(pool, held.cpu())]
        ids = free[torch.randperm(len(free))[:100]].to(device)
        ids[:10] = held[rows[:10]]  # stay
        ids[10:20] = held[rows[20:30]]  # move
        ops._write_rows(rows, held, [], [ids] if step % 4 else [], id_map)
        assert held[rows].tolist() == (ids.tolist() if step % 4 else [-1] * 100)
        assert_finds(pool, held, id_map)
        assert (id_map >= 0).sum() == (held >= 0).sum()


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("number", [0, 3, 16, 40])
def test_rows_of_any_columns_are_written(number, is_shifted, device):
    kinds = [(torch.uint8, [3]), (torch.float32, []), (torch.half, [5]), (torch.int64, [])]
    kinds += [(torch.uint8, [32]), (torch.float32, [130]), (torch.bool, [2, 3])]
    kinds = [(torch.int64, []), *(kinds[at % len(kinds)] for at in range(number))]

    def drawn(count):
        return [
            torch.randint(1, 99, (count, *shape), device=device).to(dtype) for dtype, shape in kinds
        ]

    columns, values, rows = drawn(500), drawn(300), torch.randperm(500, device=device)[:300]
    wanted = [column.index_copy(0, rows, x) for column, x in zip(columns, values, strict=True)]
    if is_shifted:
        columns, values = [shifted(x) for x in columns], [strided(x.double()) for x in values]
        values[0] = values[0].int()
    ops._write_rows(rows, columns[0], columns[1:], values, rows[:0])
    assert_close(columns, wanted, rtol=0, atol=0)
    ops._write_rows(
        torch.tensor([7, -1, 500], device=device), columns[0], columns[1:], [], rows[:0]
    )
    for column in wanted:
        column[7] = -1 if column is wanted[0] else 0
    assert_close(columns, wanted, rtol=0, atol=0)


def scattered_lists(nlist, rows):
    """Starts, ends and limits of lists in any order, of which some are empty."""
    sizes = torch.bincount(torch.randint(nlist, (rows,)) // 3 * 3, minlength=nlist)
    room, order = sizes + torch.randint(4, (nlist,)), torch.randperm(nlist)
    starts = room.cumsum(0) - room
    return starts[order], (starts + sizes)[order], (starts + room)[order]


def owners(starts, ends):
    spans = enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
    return {row: number for number, span in spans for row in range(*span)}


@every_size
def test_lists_of(nlist, count, device):
    starts, ends, _ = scattered_lists(nlist, count)
    rows, owner = torch.arange(-1, count + 3 * nlist), owners(starts, ends)
    found = ops._lists_of(*(x.to(device) for x in (rows[None], starts, ends)))
    assert found.tolist() == [[owner.get(row, 0) for row in rows.tolist()]]


@every_size
def test_sort_few(nlist, count, device):
    keys = torch.randint(-1, nlist, (min(count, 3000),), device=device)
    for given in (keys.int(), keys << 33, keys[::2]):
        torch.testing.assert_close(
            ops._sort_few(given), tuple(given.sort(stable=True)), rtol=0, atol=0
        )


@every_size
def test_place_rows(nlist, count, device):
    _, ends, limits = scattered_lists(nlist, 100)
    lists, new_ends, rows = torch.randint(nlist, (count,), dtype=torch.int32), ends.tolist(), []
    for number in lists.tolist():
        rows.append(new_ends[number])
        new_ends[number] += 1
    overflows = int((torch.tensor(rows) >= limits[lists]).sum())
    ordered, order = lists.to(device).sort(stable=True)
    for given, wanted in ((order, rows), (None, [rows[at] for at in order.tolist()])):
        found = ops._place_rows(ordered, given, ends.to(device), limits.to(device))
        assert [x.tolist() for x in found] == [wanted, new_ends, overflows]


@every_size
def test_vacate_rows(nlist, count, device):
    starts, ends, _ = scattered_lists(nlist, count * 3 // 2)
    owner = owners(starts, ends)
    rows = torch.tensor(list(owner), dtype=torch.int64)[torch.randperm(len(owner))[:count]]
    rows, new_ends, moves = rows.sort().values, ends.tolist(), {}
    lists = rows.new_tensor([owner[row] for row in rows.tolist()])
    for number in lists.unique().tolist():
        leaving = rows[lists == number].tolist()
        new_ends[number] -= len(leaving)
        holes = iter(leaving)
        for tail in range(new_ends[number], ends[number]):
            moves[tail] = tail if tail in leaving else next(holes)
    tails, targets, got = ops._vacate_rows(*(x.to(device) for x in (rows, lists, starts, ends)))
    assert list(zip(tails.tolist(), targets.tolist(), strict=True)) == sorted(moves.items())
    assert got.tolist() == new_ends


def sample(op, device):
    held, rows = torch.arange(8, device=device) * 5, torch.tensor([1, 6], device=device)
    id_map, column = mapped(held, 20), torch.ones(8, 3, device=device)
    starts, ends = torch.tensor([[0, 4], [3, 8]], device=device)
    bounds = {"starts": starts, "ends": ends}
    written = {"columns": [column], "values": [rows + 90, column[:2] * 2], "id_map": id_map}
    return {
        "_map_ids": {"id_map": torch.full_like(id_map, -1), "held": held[:1]},
        "_find_ids": {"ids": rows * 5, "held": held, "id_map": id_map},
        "_lists_of": {"rows": rows, **bounds},
        "_sort_few": {"keys": rows},
        "_place_rows": {"lists": (rows // 4).int(), "order": None, "ends": starts, "limits": ends},
        "_vacate_rows": {"rows": rows, "lists": rows // 4, **bounds},
        "_write_rows": {"rows": rows, "held": held, **written} | {"id_map": id_map[:0].clone()},
    }[op]


@pytest.mark.parametrize("op", STORAGE_OPS)
def test_opcheck(op, device):
    torch.library.opcheck(getattr(ops, op).default, tuple(sample(op, device).values()))


def test_calls_leak_nothing(device):
    calls = [(getattr(ops, op), sample(op, device)) for op in STORAGE_OPS]
    assert_no_leak(lambda: [op(**arguments) for op, arguments in calls], 2000, device)


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        ("_map_ids", "id_map", torch.Tensor.short, "id_map must be int64, or int32 .* got int16"),
        ("_map_ids", "id_map", lambda x: x[::2], "id_map must be contiguous"),
        ("_find_ids", "ids", torch.Tensor.float, "ids must hold integers"),
        ("_find_ids", "held", lambda x: x.to("meta"), "held must be on"),
        ("_sort_few", "keys", lambda x: x.short(), "keys must be int64 or int32"),
        ("_lists_of", "starts", lambda x: x[1:], r"starts must have shape \[2\]"),
        ("_place_rows", "ends", lambda x: x[:0], "ends must have at least one list"),
        ("_place_rows", "lists", torch.Tensor.long, "lists must be int32"),
        ("_vacate_rows", "lists", lambda x: x[1:], r"lists must have shape \[2\]"),
        ("_write_rows", "held", torch.Tensor.int, "held must be int64"),
        ("_write_rows", "columns", lambda x: [x[0][1:]], "columns must each have 8 rows"),
        ("_write_rows", "columns", lambda x: [strided(x[0])], "columns must be contiguous"),
        ("_write_rows", "values", lambda x: x[:1], "values must be no tensors or 2"),
        ("_write_rows", "values", lambda x: [x[0], x[1].T], r"values must hold 2 rows .* \[3, 2\]"),
    ],
)
def test_a_bad_argument_is_named(op, name, spoil, message, device):
    arguments = sample(op, device)
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(**arguments | {name: spoil(arguments[name])})
