"""What the stages run: on a card, and in a rehearsal."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_stages.random_model import qwen3_moe_config
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape
from nybble_kernels.doctor.shapes import MODELS, PAIRS, PLAIN, ModelShape, affine, trellis
from nybble_kernels.weight_format import WeightFormat


class AttentionShape(NamedTuple):
    """A step in which each sequence computes the last `num_new` of its `context` tokens."""

    num_seqs: int
    num_new: int  # 1, or the whole context
    context: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """The shapes and counts of every stage."""

    models: dict[str, ModelShape]  # the first is the main one, which is also served
    max_model_len: int  # long, as a server's is, so that kernels which depend on it show that
    case_stride: int  # 1 checks every case of `nybble doctor`
    checked_dtypes: tuple[str, ...]
    checked_prompts: tuple[int, ...]  # the last is the most tokens in a step
    checked_batches: tuple[int, ...]  # of decoding sequences; the last is the most
    num_replays: int  # of one step, which must all give the same bits
    matmul_formats: tuple[WeightFormat, ...]  # the first is timed on every model, and the rest on the main one
    matmul_tokens: tuple[int, ...]
    attention_shapes: tuple[AttentionShape, ...]
    mixture_name: str
    mixture: dict[str, Any]  # the config.json of a mixture of experts
    expert_formats: tuple[WeightFormat, ...]
    expert_tokens: tuple[int, ...]
    convolution: ConvShape
    delta_rule: DeltaShape
    latent_attention: tuple[int, int, int]  # its heads, and the widths of the latent and of the rotary key
    hybrid_steps: tuple[AttentionShape, ...]
    decode_context: int
    decode_batches: tuple[int, ...]
    timed_prompts: tuple[int, ...]
    steps_per_lap: int
    bench_flags: str
    splits: tuple[str, ...]  # flags that spread a model over two devices
    calibration: tuple[int, int]  # windows, and the tokens of each
    searched_lane: tuple[int, int]  # of a trellis weight: its steps, and its rows

    @property
    def main_name(self) -> str:
        return next(iter(self.models))

    @property
    def main_model(self) -> ModelShape:
        return self.models[self.main_name]


REAL = Sizes(
    models=MODELS,
    max_model_len=32768,
    case_stride=1,
    checked_dtypes=("float16", "bfloat16"),
    checked_prompts=(5, 37, 100, 300, 700, 2048),
    checked_batches=(1, 2, 3, 8, 16, 17, 33, 64),
    num_replays=200,
    # The default recipe writes symmetric formats above all, with groups of 64 in models that are under 2,048 wide.
    matmul_formats=(
        affine(4),
        affine(4, 256),
        affine(4, 64),
        affine(4, 16),
        affine(3),
        affine(5),
        affine(6),
        PLAIN,
        PAIRS,
        *map(trellis, (2, 3, 4, 5, 6)),
    ),
    matmul_tokens=(1, 16, 32, 64, 128, 256, 512, 4096),
    attention_shapes=(
        AttentionShape(1, 1, 300),
        AttentionShape(1, 1, 2000),
        AttentionShape(1, 1, 16000),
        AttentionShape(16, 1, 2000),
        AttentionShape(64, 1, 500),
        AttentionShape(64, 1, 2000),
        AttentionShape(1, 512, 512),
        AttentionShape(1, 4096, 4096),
    ),
    mixture_name="30b-a3b",
    mixture=qwen3_moe_config(num_layers=48),
    expert_formats=(
        affine(4),
        PLAIN,
        WeightFormat(type="trellis", bits=4, group_size=256),  # which divides an expert's 768 channels
        WeightFormat(type="codebook", bits=4, group_size=32),  # as MXFP4
    ),
    expert_tokens=(1, 4, 16, 64, 512, 4096),
    convolution=ConvShape(num_channels=8192, kernel_size=4),  # this and the next are Qwen3.5-4B's
    delta_rule=DeltaShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128),
    latent_attention=(20, 512, 64),  # GLM-4.7-Flash's
    hybrid_steps=(
        *(AttentionShape(num_seqs, 1, 2000) for num_seqs in (1, 16, 64)),
        *(AttentionShape(1, length, length) for length in (512, 4096)),
    ),
    decode_context=512,
    decode_batches=(1, 16, 64),
    timed_prompts=(128, 512, 2048),
    steps_per_lap=8,
    bench_flags="--concurrency 1,16,64 --duration 2 --input-len 512 --output-len 128",
    splits=("--tensor-parallel-size=2", "--pipeline-parallel-size=2"),
    calibration=(16, 512),
    searched_lane=(512, 14336),
)

TOY = Sizes(
    models={"toy": ModelShape(256, 256, 4, 2, 2, 512)},
    max_model_len=64,
    case_stride=13,
    checked_dtypes=("float16",),
    checked_prompts=(19,),
    checked_batches=(1, 3),
    num_replays=2,
    matmul_formats=(affine(4),),
    matmul_tokens=(1,),
    attention_shapes=(AttentionShape(2, 1, 20), AttentionShape(1, 20, 20)),
    mixture_name="toy mixture",
    mixture=qwen3_moe_config(num_layers=2, num_experts=3)
    | {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 2, "vocab_size": 512}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    expert_formats=(affine(4),),
    expert_tokens=(1,),
    convolution=ConvShape(num_channels=32, kernel_size=4),
    delta_rule=DeltaShape(num_key_heads=1, num_value_heads=1, key_dim=16, value_dim=16),
    latent_attention=(2, 32, 16),
    hybrid_steps=(AttentionShape(1, 1, 20), AttentionShape(1, 16, 16)),
    decode_context=20,
    decode_batches=(1, 2),
    timed_prompts=(4,),
    steps_per_lap=1,
    bench_flags="--concurrency 2 --requests 2 --input-len 4 --output-len 3",
    splits=("--tensor-parallel-size=2",),
    calibration=(2, 32),
    searched_lane=(8, 2),
)
