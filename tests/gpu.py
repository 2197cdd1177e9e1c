import pytest
import torch

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="it needs a GPU, and `make test-gpu`"
)
