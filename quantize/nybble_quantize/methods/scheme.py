"""How a method is asked to store a matrix."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    bits: int  # of one code
    group_size: int
    has_zeros: bool = False
    pairs: bool = False  # each code names a point of a grid of two weights
    signed: bool = True  # whether scales may be negative
