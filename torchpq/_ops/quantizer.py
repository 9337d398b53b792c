"""The private ops of a ``VectorQuantizer``'s step."""

from torchpq._ops.declaration import declare, declare_unbatched

# S stages, each with M groups of C codewords. A rank has N rows for the first U stages.
ROWS, EACH, CODEWORDS = "[N, M * dsub]", "[S, M, C]", "[S, M, C, dsub]"
CANDIDATES = "[S, M, C, candidates]"

declare(
    "_quantize_stages",
    f"float32 {ROWS}",
    "int64 [N, S * M]",
    "int32 [S, N, M]",
    "float32 [S, N, M]",
    "float32 [kept, N, M * dsub]",
    f"float32 {ROWS}",
    "bool [N]",
    codebooks=f"float {CODEWORDS}",
    x=f"float {ROWS}",
    mask="bool [N]",
)
declare(
    "_summarize_stages",
    "int64 [N]",
    "float32 []",
    "float32 []",
    errors="float [S, N, M]",
    is_usable="bool [N]",
)
UPDATE = {
    "values": f"float {CODEWORDS}",
    "counts": f"float {EACH}",
    "idle": f"float {EACH}",
    "calls": "integer [one]",
    "inputs": "float [S, N, M * dsub]",
    "clusters": "int32 [S, N, M]",
    "errors": "float [S, N, M]",
    "ends": "integer [N]",
}
declare("_follow_rows", f"float32 {CODEWORDS}", *[f"float32 {EACH}"] * 2, "int64 [one]", **UPDATE)
declare_unbatched("_follow_rows_in_place", lambda _: None, **UPDATE)
declare(
    "_find_revivals",
    f"float32 {EACH}",
    f"bool {EACH}",
    f"int64 {CANDIDATES}",
    f"float32 {CANDIDATES}",
    "float32 [S]",
    hits=f"float {EACH}",
    idle=f"float {EACH}",
    errors="float [U, N, M]",
    ends="integer [N]",
    calls="integer [_]",
    places="integer [S, _]",
)
declare(
    "_aim_codewords",
    f"float32 {CODEWORDS}",
    means=f"float {CODEWORDS}",
    is_dead=f"bool {EACH}",
    candidates=f"integer {CANDIDATES}",
    candidate_errors=f"float {CANDIDATES}",
    inputs="float [U, N, M * dsub]",
)
declare(
    "_move_codewords",
    f"float32 {CODEWORDS}",
    f"float32 {EACH}",
    f"float32 {EACH}",
    values=f"float {CODEWORDS}",
    targets=f"float {CODEWORDS}",
    counts=f"float {EACH}",
    hits=f"float {EACH}",
    idle=f"float {EACH}",
    is_dead=f"bool {EACH}",
    has_rows="float [S]",
)
