import numpy as np
import pytest
import torch

from moerl.backend import cpu_matmul


@pytest.mark.skipif(not cpu_matmul.suits(torch.empty(999, 1)), reason="this CPU has no AVX-512")
@pytest.mark.parametrize("counts", [[0, 64, 1, 0, 1100, 63], [700], [5, 0], [130, 70, 0]])
@pytest.mark.parametrize("by_column", [False, True])
def test_each_row_is_multiplied_by_its_own_matrix(counts, by_column):
    torch.manual_seed(0)
    rows, matrices = torch.randn(sum(counts), 24), torch.randn(len(counts), 24, 10)
    matrices = matrices.mT.contiguous().mT if by_column else matrices
    expected = torch.einsum("na,nab->nb", rows.double(), matrices.double().repeat_interleave(torch.tensor(counts), 0))
    torch.testing.assert_close(cpu_matmul.multiply(rows, matrices, np.cumsum(counts).tolist()), expected.float())
