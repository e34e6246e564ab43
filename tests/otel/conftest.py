import pytest


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    """The SDK only logs a span that is ended twice, or an attribute of the wrong type."""
    yield
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]
