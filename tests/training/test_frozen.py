from torch import nn

from avalanche_nice.training.frozen import FrozenModes, frozen_modules


def test_frozen_modules_are_found_with_their_insides_and_their_weightless_norms():
    scaler, norm = nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(2, affine=False)
    block = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(scaler, block, norm, nn.Dropout(), nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    assert frozen_modules(model) == [block, *block, norm]


def test_a_module_that_is_unfrozen_trains_again():
    model, modes = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False), nn.Linear(2, 2)), FrozenModes()
    modes.follow(model)
    assert [module.training for module in model] == [False, True]
    modes.follow(model.requires_grad_(True))
    assert [module.training for module in model] == [True, True]
