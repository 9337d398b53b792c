"""A model of the time that a search takes, so that no choice rests on a timing.

Only the ratios within one device type matter. ``python -m benchmarks choices`` checks them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torchpq._build_index.corpus import Corpus
from torchpq._build_index.layouts import Codes, Layout

BATCH = 1000


class Price(NamedTuple):
    """Nanoseconds for a query and one thing of some width."""

    each: float
    per_dimension: float

    def at(self, width: int) -> float:
        return self.each + self.per_dimension * width


@dataclass(frozen=True)
class Prices:
    call: float  # nanoseconds for a batch
    byte: float  # and to read a byte of the lists that any of its queries probes
    row: dict[Codes, Price]
    centroid: Price
    probe: Price
    refined: Price


PRICES = {
    "cuda": Prices(  # an H100
        call=100_000,
        byte=0.0004,
        row={
            "scalar": Price(0.0004, 0.0000024),
            "float16": Price(0.0004, 0.0000074),
            "float32": Price(0.0004, 0.0000074),
            "product": Price(0.0004, 0.000015),
        },
        centroid=Price(0.008, 0.00006),
        probe=Price(0.15, 0.0),
        refined=Price(0.5, 0.001),
    ),
    "cpu": Prices(  # one core of an AMD EPYC with AVX2
        call=1_700_000,
        byte=0.17,
        row={
            "scalar": Price(0.35, 0.0095),
            "float16": Price(0.0, 0.0165),
            "float32": Price(0.0, 0.0165),
            "product": Price(0.0, 0.0175),
        },
        centroid=Price(1.6, 0.023),
        probe=Price(120.0, 0.6),
        refined=Price(180.0, 1.4),
    ),
}


def cost(layout: Layout, corpus: Corpus, scanned: float, nprobe: int, refined: int) -> float:
    """Nanoseconds for a batch whose queries each scan so many rows, and refine so many."""
    prices, width = PRICES[corpus.device.type], layout.rotate_to or layout.dim
    query = (
        (layout.nlist + (layout.rotate_to or 0)) * prices.centroid.at(width)
        + nprobe * prices.probe.at(width)
        + scanned * prices.row[layout.codes].at(width)
        + refined * prices.refined.at(layout.dim)
    )
    read = min(corpus.count, BATCH * scanned) * layout.scanned_bytes
    return prices.call + read * prices.byte + BATCH * query


def is_cheaper(cost: float, other: float) -> bool:
    """By enough to be worth more memory, or another fit."""
    return cost < 0.95 * other
