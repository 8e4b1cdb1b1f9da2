import pytest
import torch

from tgi_backends.layers.positions import Rotary
from tgi_backends.specs.positions import Rope

CPU = torch.device("cpu")


def test_the_table_holds_each_position_s_cosines_and_sines():
    angles = torch.arange(5000.0)[:, None] * torch.tensor([1, 0.01])
    expected = torch.cat([angles.cos(), angles.sin()], dim=1)
    torch.testing.assert_close(Rotary(Rope(theta=10000.0), 4, CPU).table(5000), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scaling", ["dynamic", "longrope"])
def test_there_is_no_table_once_angles_depend_on_the_prompt(scaling):
    rotary = Rotary(Rope(scaling=scaling, factor=2.0, original_positions=64), 4, CPU)
    assert rotary.table(64).shape == (64, 4)
    assert rotary.table(65) is None


def test_a_very_long_context_takes_no_memory_for_a_table():
    assert Rotary(Rope(), 128, CPU).table(1 << 20) is None
