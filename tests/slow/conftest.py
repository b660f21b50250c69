from pathlib import Path

import pytest


@pytest.fixture
def data(request):
    folder = request.config.getoption("--data")
    if not folder:
        pytest.skip("needs --data FOLDER, laid out as docs/contributing.md says")
    return Path(request.config.invocation_params.dir, folder).resolve()
