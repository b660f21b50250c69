import pytest

from tunewell.hardware.cpu import matmul


@pytest.fixture(autouse=True)
def onednn_for_tiny_models(monkeypatch):
    """Their products are so small that BLAS would otherwise compute all of them."""
    monkeypatch.setattr(matmul, "SMALLEST_PRODUCT", 0)
