import pytest
from example_runs import run


@pytest.fixture
def error_of(capsys, request):
    """Runs the test module's `EXAMPLE`, which must fail, and returns its one line."""

    def failing(*arguments, status=1):
        assert run(request.module.EXAMPLE, *arguments) == status
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return failing
