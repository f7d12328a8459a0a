"""Refuses a model that could not be exported to its `--target`, before the work starts."""

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export.experts import experts_obstacle
from nybble_model.export.gguf.hyperparameters import describe_model
from nybble_model.outline import Outline
from nybble_quantize.allocation.schemes import SchemeOptions, matrix_kinds
from nybble_quantize.job.recipe import Recipe

_REMEDY = "Use --target compressed-tensors with whole --bits and no --override of some experts, or leave out --target."


def check_target(model: Checkpoint | Outline, recipe: Recipe) -> None:
    """Raise NybbleError unless the target of a resolved recipe can hold the model's architecture."""
    if recipe.target == "gguf":
        describe_model(model.config, model.spec)
        return
    layout = model.layout
    spec = layout.spec
    stacks = [module for site in spec.sites() if site.is_routed for module in site.modules]
    if recipe.target == "nybble" or not stacks:
        return
    options = SchemeOptions(recipe, spec.hidden_size, [site.num_inputs for site in spec.sites()])
    fixed = options.overridden(list(matrix_kinds(layout)))
    widths: dict[str, int | None] = {}
    for module in stacks:
        if module in fixed:
            scheme = fixed[module]
            widths[module] = None if scheme is None else scheme.bits
        elif recipe.allocation == "uniform":
            assert recipe.bits is not None
            widths[module] = int(recipe.bits)
        else:
            raise NybbleError(
                f"--target {recipe.target} needs one width for all experts, and these settings would share widths out.",
                "Use whole --bits with the default --allocation, or fix the width with --override 'experts.*=4'.",
            )
    obstacle = experts_obstacle(layout, recipe.target, widths)
    if obstacle is not None:
        raise NybbleError(f"The result could not be exported as {recipe.target}: {obstacle}.", _REMEDY)
