"""Each fused kernel beside its plain form, and what happens to one that fails its trial."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from shardwright.formats.encoding import DECODING
from shardwright.kernels import fused, norm
from shardwright.runtime import accelerators
from shardwright.runtime.logs import log
from tests.fused import variants
from tests.support.equal import assert_close

ROUNDING = {torch.float32: 2e-6, torch.bfloat16: 2**-8}  # in bfloat16, one rounding of each result


@pytest.mark.parametrize("dtype", fused.TYPES, ids=str)
@pytest.mark.parametrize("case", variants.AWKWARD, ids=variants.title)
def test_results_and_gradients_equal_the_plain_forms(here, case, dtype):
    function, *variant = case
    assert function.disagreement(here, dtype, *variant) < ROUNDING[dtype]


@pytest.mark.parametrize("dtype", fused.TYPES, ids=str)
@pytest.mark.parametrize("encoding", variants.encodings(301), ids=lambda encoding: str(encoding)[:80])
def test_decoding_gives_the_same_bits(here, encoding, dtype):
    _, rows, out = DECODING.sample(lambda *sizes: torch.randn(sizes).to(here, dtype), encoding)
    assert torch.equal(DECODING.fused(encoding, rows, out.clone()), DECODING.plain(encoding, rows, out))


def test_a_norms_program_adds_up_the_weights_gradient_over_many_tiles(here):
    with patch.object(norm, "BACKWARD_PROGRAMS", 2):
        assert norm.RMS_NORM.disagreement(here, torch.float32, variants.PLAIN, 700, True) < ROUNDING[torch.float32]


def test_a_norm_of_transposed_heads_copies_nothing(here):
    x, weight = torch.randn(1, 7, 3, 2, 16, device=here)[..., 0, :].transpose(1, 2), torch.randn(16, device=here)
    x.requires_grad_()
    with patch.object(fused, "launch", wraps=fused.launch) as launch:
        out = norm.RMS_NORM.fused(variants.PLAIN, x, weight, None)
    assert launch.call_args.args[2].data_ptr() == x.data_ptr()
    assert_close(out, norm.RMS_NORM.plain(variants.PLAIN, x, weight, None).cpu(), "the norm")


def forgets_the_offset(launch, kernel, grid, *args, **constants):
    launch(kernel, grid, *args, **constants | {"OFFSET": 0})


def errs_only_backward(launch, kernel, grid, *args, **constants):
    launch(kernel, grid, *args, **constants | ({"OFFSET": 0} if kernel.__name__ == "backward" else {}))


def does_not_compile(*_, **__):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("fault", [forgets_the_offset, errs_only_backward, does_not_compile])
def test_a_kernel_that_fails_its_trial_gives_way_to_the_plain_form_with_a_warning(here, fault):
    sound, said = accelerators.of(here.type), []
    broken = replace(sound, triton=lambda *args, **constants: fault(sound.triton, *args, **constants))
    function, x = replace(norm.RMS_NORM, name=fault.__name__), torch.ones(2, 8, device=here)
    log.addFilter(listen := lambda record: said.append(record.getMessage()))
    with patch.dict(accelerators.KNOWN, {here.type: broken}):
        chosen = [function.choose(x, variants.ZERO_CENTRED, 8, True) for _ in range(2)]
    log.removeFilter(listen)
    assert chosen == [function.plain] * 2
    assert len(said) == 1 and f"the fused {fault.__name__} failed its self-test" in said[0]
    assert norm.RMS_NORM.choose(x, variants.ZERO_CENTRED, 8, True) is function.fused
