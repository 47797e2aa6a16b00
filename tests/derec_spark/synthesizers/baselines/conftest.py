import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def single_torch_thread():
    """Limit torch to one thread, as in a Spark task."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_thread_count)
