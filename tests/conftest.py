from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real files from other projects, which are not part of this one."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return SHARED_DATA
