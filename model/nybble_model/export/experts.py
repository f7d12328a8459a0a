"""What the packed formats' loaders need of a mixture of experts. Each expert is written as modules of its own."""

from collections.abc import Mapping

from nybble_model.architecture.expert_storage import PerExpert
from nybble_model.architecture.experts import experts_of
from nybble_model.architecture.layout import Layout


def is_published_per_expert(layout: Layout) -> bool:
    """Whether the family's own files have modules for each expert. transformers reads packed experts only then."""
    mixtures = [experts for layer in layout.spec.layers for experts in experts_of(layer)]
    return all(isinstance(experts.storages[0].gate, PerExpert) for experts in mixtures)


def experts_obstacle(layout: Layout, format_name: str, widths: Mapping[str, int | None]) -> str | None:
    """Why the format cannot hold stacks of those widths, by module, if it cannot. None stands for a dense stack.

    vLLM needs one scheme for a layer's experts. transformers decodes all of a model's by one, and skips dense ones.
    """
    if format_name != "compressed-tensors" and not is_published_per_expert(layout):
        return "this family publishes its experts fused, and only compressed-tensors has a layout for them"
    first = next(iter(widths), "")
    for module, bits in widths.items():
        if bits is None:
            return f"{module} is dense, and loaders need all experts packed"
        if bits != widths[first]:
            return (
                f"{module} has {bits} bits and {first} has {widths[first]}, but loaders need one width for all experts"
            )
    return None
