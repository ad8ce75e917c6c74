import pytest


@pytest.fixture
def kept_products(monkeypatch):
    """Keep even small matrix products as operations. A really wide cell takes long to interpret."""
    monkeypatch.setattr("functad.kernels.pallas._forward._MAX_UNROLLED", 0)
