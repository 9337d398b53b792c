"""What a fake kernel checks of a search's conditions, beyond the layout of each tensor."""

from typing import Any

from torchpq._ops.layouts import FakeCall

# As in csrc/kernels/filter.h.
_MOST_CONDITIONS = 64
_IN, _NOT_IN, _HAS_NONE = 6, 7, 10


def check_conditions(call: FakeCall, arguments: dict[str, Any]) -> None:
    columns, values, tests = (arguments[name] or [] for name in ("columns", "values", "tests"))
    lengths = f"{len(columns)}, {len(values)} and {len(tests)}"
    are_even = len(columns) == len(values) == len(tests)
    call.check(are_even, "columns", "as many as values and tests", lengths)
    call.check(len(tests) <= _MOST_CONDITIONS, "columns", f"at most {_MOST_CONDITIONS}", len(tests))
    for at, (column, value, test) in enumerate(zip(columns, values, tests, strict=True)):
        last = _NOT_IN if column.is_floating_point() else _HAS_NONE
        call.check(0 <= test <= last, f"tests[{at}]", f"0 to {last} for {column.dtype}", test)
        name = f"values[{at}]"
        call.check(value.dtype == column.dtype, name, f"of the dtype of columns[{at}]", value)
        if test not in (_IN, _NOT_IN):
            call.check(value.shape[-1] == 1, name, "[..., 1] unless it is a set", value)
