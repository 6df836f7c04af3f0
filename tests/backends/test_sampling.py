import numpy as np
import pytest
import torch
from octavo.kernels.backend import NO_TOKEN, Draws
from support import oracle

# (temperature, top-k, top-p, min-p)
FILTERS = [
    (1.0, 0, 1.0, 0.0),
    (0.3, 0, 1.0, 0.0),
    (2.0, 5, 1.0, 0.0),
    (1.0, 10**9, 1.0, 0.0),
    (1.0, 0, 0.5, 0.0),
    (3.0, 0, 0.9, 0.0),
    (1.5, 0, 1.0, 0.1),
    (2.0, 20, 0.7, 0.0),
    (2.0, 40, 0.9, 0.3),
]


def sample(rig, logits, filters):
    """Returns each row's token and noise key."""
    keys = torch.randint(-(2**31), 2**31, (2, len(logits))).int()
    dtypes = (torch.float32, torch.int32, torch.float32, torch.float32)
    columns = [torch.tensor(x, dtype=dtype) for x, dtype in zip(zip(*filters, strict=True), dtypes, strict=True)]
    on_device = rig.strided(logits)
    tokens = rig.backend().sample(on_device, Draws(*map(rig.put, [*columns, *keys])))
    assert tokens.dtype == torch.int32
    assert torch.equal(on_device.cpu().nan_to_num(), logits.nan_to_num())
    return tokens.tolist(), keys.T.tolist()


@pytest.mark.parametrize("vocabulary", [7, 1000, 50257])
def test_the_token_is_the_one_that_the_noise_picks(rig, vocabulary):
    filters = FILTERS if rig.interpreted else FILTERS * 8
    logits = torch.randn(len(filters), vocabulary) * 3
    logits[:, 2::5] = -torch.inf
    for row, rule, token, key in zip(logits, filters, *sample(rig, logits, filters), strict=True):
        scores = oracle.race(oracle.survivors(row, *rule), *key)
        assert scores[token] >= scores.max() - 1e-4, rule


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ((9.0, 2, 1.0, 0.0), {1, 3, 4}),
        ((1.0, 0, 0.45, 0.0), {1, 3, 4}),
        ((1.0, 0, 0.39, 0.0), {3}),
        ((1.0, 0, 0.85, 0.0), {0, 1, 3, 4}),
        ((1.0, 0, 1.0, 0.45), {1, 3, 4}),
        ((1.0, 3, 0.45, 0.0), {3}),  # top-p counts the mass that top-k left
        ((1.0, 0, 0.45, 0.45), {1, 3, 4}),  # and not the mass that min-p left
    ],
    ids=str,
)
def test_filters_keep_ties_and_apply_in_order(rig, rule, kept):
    logits = torch.tensor([0.15, 0.2, 0.05, 0.4, 0.2]).log().repeat(32, 1)
    assert set(sample(rig, logits, [rule] * 32)[0]) == kept


def test_samples_follow_the_distribution(rig):
    draws, rule = (150 if rig.interpreted else 20000), (1.3, 0, 0.95, 0.0)
    logits = torch.randn(8)
    expected = oracle.survivors(logits, *rule) * draws
    counts = np.bincount(sample(rig, logits.repeat(draws, 1), [rule] * draws)[0], minlength=8)
    assert (abs(counts - expected) <= 4 * expected**0.5).all()


def test_greedy_takes_the_lowest_id_among_equals(rig):
    logits = -torch.rand(3, 9001) - 1
    logits[0, [8999, 4100, 4101]] = logits[1, 9000] = logits[2, :] = -0.5
    assert sample(rig, logits, [(0.0, 3, 0.5, 0.1)] * 3)[0] == [4100, 9000, 0]


def test_extreme_settings_give_the_greedy_token(rig):
    filters = [(1e-30, 0, 1.0, 0.0), (1e-5, 0, 0.9, 0.0), (1.0, 1, 1.0, 0.0), (1.0, 0, 1e-30, 0.0), (1.0, 0, 1.0, 1.0)]
    logits = torch.randn(len(filters), 300) * 20
    assert sample(rig, logits, filters)[0] == logits.argmax(1).tolist()


@pytest.mark.parametrize("rule", [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (1.0, 5, 0.9, 0.1)], ids=str)
def test_a_broken_row_gets_no_token_and_harms_no_other(rig, rule):
    logits = torch.randn(5, 301)
    logits[0, 300], logits[1, 7], logits[2], logits[3], logits[4, 0] = (
        torch.nan,
        torch.inf,
        *[-torch.inf] * 2,
        torch.nan,
    )
    logits[3, 123] = -1e30
    assert sample(rig, logits, [rule] * 5)[0] == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 123, NO_TOKEN]
