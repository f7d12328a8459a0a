"""How much calibration text a model gets by default."""

from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import ModelSpec

USUAL_TOKENS = 32_768  # about as many as the built-in corpus has
MAX_TOKENS = 262_144  # what GPTQ's authors used, on models of up to 175B parameters
_USUAL_WIDTH = 8192
_TOKENS_PER_FURTHER_INPUT = 8


def default_num_tokens(spec: ModelSpec) -> int:
    """The tokens to calibrate on. They grow with the widest input, since a Hessian of K inputs is K by K."""
    further_inputs = max(0, max(map(_effective_width, spec.sites())) - _USUAL_WIDTH)
    return min(MAX_TOKENS, USUAL_TOKENS + _TOKENS_PER_FURTHER_INPUT * further_inputs)


def _effective_width(site: Site) -> int:
    """An expert that sees a quarter of the tokens has as few for each input as a matrix four times as wide."""
    if site.top_k is None:
        return site.num_inputs
    return site.num_inputs * site.num_experts // site.top_k
