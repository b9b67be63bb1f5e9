"""The judge catches each reported fault of Transformer layers."""

import pytest
import wrong_transformers as wrong

FAULTS = [
    (wrong.divides_by_the_deviation, "rms_norm", "reference"),
    (wrong.squares_in_16_bits, "rms_norm", "precision"),
    (wrong.rounds_its_positions, "rotary_embedding", "accumulation"),
    (wrong.always_interleaves, "rotary_embedding", "reference"),
    (wrong.IgnoresTheOffset, "Attention", "decoding"),
    (wrong.CountsPadding, "Attention", "decoding"),
    (wrong.SeesTheFutureWithDropout, "Attention", "reference"),
    (wrong.averages_what_is_all_hidden, "dot_product_attention", "reference"),
    (wrong.lines_up_the_first_key, "dot_product_attention", "reference"),
    (wrong.alternates_its_key_heads, "dot_product_attention", "reference"),
    (wrong.one_too_wide, "dot_product_attention", "reference"),
    (wrong.BalancesPadding, "MixtureOfExperts", "reference"),
    (wrong.TakesTheSoftmaxTwice, "MixtureOfExperts", "reference"),
    (wrong.AlwaysRenormalizes, "MixtureOfExperts", "reference"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "spec", "check"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_a_fault_is_caught(judge, target, spec, check):
    result = judge(spec, check, target)
    assert result.status == "failed" and "Raised at" not in result.message, result.message
