import pytest
import torch

from avalanche_nice.experiments.config.budgets import equal_memory
from avalanche_nice.experiments.config.files import load_config
from avalanche_nice.models.recipe import ModelRecipe
from avalanche_nice.nice.network import count_neurons

# Dense weights are Table 3's, and neurons are its logistic regressions' sizes less the intercept.
# The images are m x classes x neurons / 8 bytes over the bytes of one image, worked by hand.
PAPER = [
    ("mnist", (1, 28, 28), 10, 798_504, 575, 46),
    ("fashion", (1, 28, 28), 10, 798_504, 575, 46),
    ("emnist", (1, 28, 28), 26, 806_504, 591, 122),
    ("cifar10", (3, 32, 32), 10, 4_412_256, 3437, 210),
    ("cifar100", (3, 32, 32), 100, 4_504_416, 3527, 718),
    ("tiny-imagenet", (3, 64, 64), 200, 11_605_696, 4107, 209),
]


@pytest.mark.parametrize(("name", "shape", "classes", "weights", "neurons", "images"), PAPER)
def test_each_config_builds_the_network_of_table_3(name, shape, classes, weights, neurons, images):
    config = load_config(f"nice/{name}")
    model = config.model.resolved(shape, classes).build(shape)
    batch = torch.zeros(2, *shape)
    assert sum(weight.numel() for weight in model.parameters() if weight.ndim > 1) == weights
    assert model(batch).shape == (2, classes)
    assert count_neurons(model, batch) == neurons
    assert equal_memory(config.memory_per_class, classes, neurons, batch[0].numel()) == images


@pytest.mark.parametrize(
    ("shape", "kind"), [((7,), "MLP"), ((2, 50), "MLP"), ((1, 3, 3), "MLP"), ((3, 9, 14), "SmallCNN")]
)
def test_the_default_model_suits_the_inputs(shape, kind):
    model = ModelRecipe().resolved(shape, 5).build(shape)
    assert type(model).__name__ == kind
    assert model(torch.zeros(2, *shape)).shape == (2, 5)


def test_kaiming_weights_have_variance_two_over_fan_in():
    model = ModelRecipe(name="mlp", init="kaiming", outputs=3).build((200,))
    assert model.features[1].weight.var().item() == pytest.approx(2 / 200, rel=0.05)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"name": "vgg"}, "Unknown model 'vgg'"),
        ({"name": "slim-vgg11"}, "images of at least 16x16"),
        ({"name": "mlp", "hiden": [3]}, "hiden"),
        ({"name": "no_such_module:Net"}, "Cannot import model"),
        ({"name": "builtins:dict"}, "dict"),
    ],
)
def test_a_bad_recipe_is_named(recipe, message):
    with pytest.raises(ValueError, match=message):
        ModelRecipe(outputs=3, **recipe).build((1, 8, 8))
