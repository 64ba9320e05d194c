"""The sum of a numeric column, which people can check for themselves."""

import math
from dataclasses import dataclass
from fractions import Fraction

# Of the sum of the magnitudes: the order of additions moves a sum of floats by far less.
_FLOAT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ColumnSum:
    # A Fraction is exact.
    value: Fraction | float = Fraction(0)
    magnitude: float = 0.0
    digits: int = 0  # after the point

    def __add__(self, other: "ColumnSum") -> "ColumnSum":
        digits = max(self.digits, other.digits)
        return ColumnSum(self.value + other.value, self.magnitude + other.magnitude, digits)

    def agrees_with(self, other: "ColumnSum") -> bool:
        if self.value == other.value or str(self) == str(other) == "nan":
            return True
        slack = _FLOAT_TOLERANCE * max(self.magnitude, other.magnitude)
        return math.isfinite(slack) and math.fabs(self.value - other.value) <= slack

    def __str__(self) -> str:
        if isinstance(self.value, float):
            return f"{self.value:.12g}"
        whole, rest = divmod(int(abs(self.value) * 10**self.digits), 10**self.digits)
        fraction = f".{rest:0{self.digits}d}" if self.digits else ""
        return f"{'-' if self.value < 0 else ''}{whole}{fraction}"
