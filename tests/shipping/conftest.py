"""These tests need extras, which the quick tests must not. They are collected only on request."""


def pytest_ignore_collect(config):
    marks = config.getoption("markexpr")
    is_requested = not marks or any(
        name in marks and f"not {name}" not in marks for name in ("shipping", "slow")
    )
    return None if is_requested else True
