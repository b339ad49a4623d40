from tests.planted_study import planted_study  # noqa: F401
