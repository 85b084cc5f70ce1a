import pytest
import torch


@pytest.fixture(scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.exit(f"make test-gpu needs an NVIDIA GPU, and torch {torch.__version__} finds none", returncode=1)
    return "cuda"


@pytest.fixture(
    scope="session", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.long)]
)
def device(request):
    """On a CPU a test shows only that it and its job have no plain bugs."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
