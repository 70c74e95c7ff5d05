from sksa_train.recipe.schema import LossWeights
from sksa_train.train.losses.registry import LOSSES


def test_each_loss_has_its_recipe_field_and_each_field_its_loss():
    assert [loss.name for loss in LOSSES] == list(LossWeights.model_fields)
