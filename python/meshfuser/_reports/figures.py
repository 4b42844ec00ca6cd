"""Writes amounts as people do, to three digits."""

from collections.abc import Sequence


def _scaled(amount: float, units: Sequence[str]) -> str:
    """Writes an amount in the best of `units`, each of which is a thousand times the one before."""
    for unit in units[:-1]:
        if round(amount) < 1000:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} {units[-1]}" if amount < 100 else f"{amount:,.0f} {units[-1]}"


def bytes_text(count: float) -> str:
    return _scaled(count, ["B", "kB", "MB", "GB", "TB"])


def time_text(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["µs", "ms", "s"])
