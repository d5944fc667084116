"""Hypothesis settings under which every run tries the same examples."""

from hypothesis import HealthCheck, settings


def seeded(examples=100):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
