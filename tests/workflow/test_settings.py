import json
from dataclasses import replace

import pytest

from pyro_pacbnn.data.files import ReadOptions
from pyro_pacbnn.workflow.defaults import TUNED_CHOICES, choose_settings
from pyro_pacbnn.workflow.named_sets import open_data
from pyro_pacbnn.workflow.priors import PRIORS, build_prior
from pyro_pacbnn.workflow.recipes import RECIPES, RESPLIT_CHOICES
from pyro_pacbnn.workflow.settings import Settings


def test_settings_and_every_recipe_survive_json():
    recipes = [recipe for named in RECIPES.values() for recipe in named.values()]
    for settings in (Settings(target_range=(0.0, 1.0)), *recipes):
        assert Settings.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings


def test_the_users_choices_multiply_those_that_the_defaults_pay():
    digits = open_data("digits", ReadOptions())
    assert choose_settings(digits, None, {}).choices == TUNED_CHOICES > 1
    assert choose_settings(digits, None, {"choices": 5}).choices == 5 * TUNED_CHOICES


@pytest.mark.parametrize("name", [name for name in PRIORS if name != "learned"])
def test_a_scale_on_the_command_line_reaches_the_prior(name):
    settings = choose_settings(open_data("digits", ReadOptions()), None, {"prior": f"{name}:0.37"})
    assert 0.37 in vars(build_prior(settings)).values()


def test_layers_get_their_own_scales():
    prior = build_prior(Settings(prior="gaussian", prior_scale={"1.*": None, "*": 0.2}))
    assert prior["1.*"] is None and (prior["*"].scale, prior["*"].loc) == (0.2, "init")


def test_defaults_for_named_images_pay_for_the_grid_of_the_recipes():
    digits = open_data("digits", ReadOptions())
    images = replace(digits, train=(digits.train[0].view(-1, 1, 8, 8), digits.train[1]))
    assert choose_settings(images, None, {}).choices == RESPLIT_CHOICES
