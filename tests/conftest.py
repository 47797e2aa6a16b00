import pytest


def pytest_collection_modifyitems(items):
    """Mark the tests that use the shared session. A test that starts its own Spark process marks itself."""
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)


@pytest.fixture(scope="session")
def spark():
    """The session that `derec` itself starts for small inputs, with Delta."""
    from derec_spark.runtime.session import start_embedded_session

    session = start_embedded_session(delta=True, small=True, settings={"spark.master": "local[2]"})
    yield session
    session.stop()
