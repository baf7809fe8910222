"""Images are resized to the same bytes on every device."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from segrepro.adapters.support.resize import warp, warp_in_integers

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


def noise(size, channels=3):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, channels, *size), dtype=torch.uint8, generator=generator)


@given(sizes, sizes, st.sampled_from([1, 3, 4, 6]))
@example((375, 500), (224, 224), 3)
@example((64, 64), (32, 128), 3)
@example((9, 20_000), (9, 3), 3)
def test_the_integer_form_gives_the_cpus_bytes(before, after, channels):
    for images in (noise(before, channels), torch.full((1, channels, *before), 255, dtype=torch.uint8)):
        assert torch.equal(warp_in_integers(images, after), warp(images, after))


@pytest.mark.cuda
@pytest.mark.parametrize(("before", "after"), [((75, 100), (48, 130)), ((40, 8000), (32, 32))])
def test_a_gpu_gives_the_cpus_bytes_however_far_it_shrinks(before, after):
    assert torch.equal(warp(noise(before).cuda(), after).cpu(), warp(noise(before), after))


@pytest.mark.cuda
def test_a_compiled_step_can_resize():
    compiled = torch.compile(warp, fullgraph=True, backend="cudagraphs")
    for _ in range(3):
        assert torch.equal(
            compiled(noise((75, 100)).cuda(), (48, 130)).cpu(), warp(noise((75, 100)), (48, 130))
        )
    torch.compiler.reset()
