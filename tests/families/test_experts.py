"""What is checked for the table's mixtures of experts: how their files are read and written, and their sizes."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble.cli.summary import print_summary
from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.triton.layout import repack
from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.memory import Workload, plan_memory
from nybble_model.planning.sizes import PaperMatrix, PaperModel, matrix_size
from nybble_model.storage.tensor_store import TensorStore
from nybble_model.storage.weight_files import SafetensorsFile
from tests.families.table import ROWS, layout_of, tiny_config
from tests.models import edit_json, save_model

# A tensor of the last layer in each family's published models, and its shape in the table's.
PUBLISHED = {
    "qwen3_moe": ("mlp.experts.5.up_proj.weight", (56, 80)),
    "mixtral": ("block_sparse_moe.experts.5.w3.weight", (72, 80)),
    "granitemoe": ("block_sparse_moe.input_linear.weight", (6, 144, 80)),
    "olmoe": ("mlp.experts.5.down_proj.weight", (80, 72)),
    "glm4_moe": ("mlp.experts.5.gate_proj.weight", (56, 80)),
    "gpt_oss": ("mlp.experts.gate_up_proj", (6, 80, 144)),
    "qwen3_5_moe_text": ("mlp.experts.5.up_proj.weight", (56, 80)),
    "qwen3_next": ("mlp.experts.5.up_proj.weight", (56, 80)),
    "lfm2_moe": ("feed_forward.experts.5.w3.weight", (56, 80)),
    "deepseek_v3": ("mlp.experts.5.down_proj.weight", (80, 56)),
    "glm4_moe_lite": ("mlp.experts.5.gate_proj.weight", (56, 80)),
}
UP = "model.layers.1.mlp.experts.up_proj"


@pytest.fixture(scope="module", params=PUBLISHED)
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen"), "qwen3_moe")


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def with_tensors(source, folder, tensors):
    shutil.copytree(source, folder)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def values_of(folder):
    checkpoint = Checkpoint(folder)
    matrices = {module: matrix.read().values for module, matrix in checkpoint.matrices.items()}
    return matrices | {name: vector.read() for name, vector in checkpoint.vectors.items()}


def test_every_family_with_experts_is_listed():
    with_experts = {family for family in ROWS if any(site.is_routed for site in layout_of(family).spec.sites())}
    assert with_experts == PUBLISHED.keys()


def test_a_dense_export_has_the_published_tensors(model, tmp_path):
    original = tensors_of(model)
    name, shape = PUBLISHED[Checkpoint(model).config["model_type"]]
    assert original[f"model.layers.1.{name}"].shape == shape
    torch.testing.assert_close(tensors_of(nybble.export(model, tmp_path / "dense")), original, rtol=0, atol=0)


def test_experts_are_read_as_transformers_holds_them_in_memory(model, tmp_path):
    in_memory = transformers.AutoModelForCausalLM.from_pretrained(model).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in in_memory)
    folder = with_tensors(model, tmp_path / "fused", in_memory)
    torch.testing.assert_close(values_of(folder), values_of(model), rtol=0, atol=0)


def test_transposed_experts_are_told_from_others_even_if_one_tensor_is_square(tmp_path):
    model = save_model(tmp_path / "plain", "qwen3_moe", moe_intermediate_size=40)
    in_memory = transformers.AutoModelForCausalLM.from_pretrained(model).state_dict()
    transposed = {name: x.mT.contiguous() if x.dim() == 3 else x for name, x in in_memory.items()}
    for name, tensors in {"fused": in_memory, "transposed": transposed}.items():
        folder = with_tensors(model, tmp_path / name, tensors)
        torch.testing.assert_close(values_of(folder), values_of(model), rtol=0, atol=0)


def test_glms_drafting_layer_is_skipped_only_if_its_config_has_one(tmp_path):
    model = save_model(tmp_path / "plain", "glm4_moe")
    drafting = {f"model.layers.2.{name}.weight": torch.ones(2) for name in ("eh_proj", "mlp.experts.0.up_proj")}
    folder = with_tensors(model, tmp_path / "drafting", tensors_of(model) | drafting)
    assert Checkpoint(folder).num_parameters == Checkpoint(model).num_parameters
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(NybbleError, match=r"model\.layers\.2\..* has no place for"):
        Checkpoint(folder)


def test_any_rows_and_columns_of_a_stack_can_be_read(model):
    checkpoint = Checkpoint(model)
    for site in checkpoint.spec.sites():
        for module in site.modules if site.is_routed else ():
            matrix = checkpoint.matrices[module]
            whole = matrix.read().values
            for rows in (
                slice(3, 9),
                slice(50, 171),
                slice(300, None),
                slice(7, 7),
                slice(5, None, 13),
                slice(1, 333, 150),
            ):
                assert torch.equal(matrix.read(rows, slice(8, 40)).values, whole[rows, 8:40]), (module, rows)


def test_reading_some_rows_reads_no_others(qwen, monkeypatch):
    matrix, sizes, read = Checkpoint(qwen).matrices[UP], [], SafetensorsFile.read

    def watched_read(self, tensor, index):
        values = read(self, tensor, index)
        sizes.append((tensor.key.split(".")[-3], len(values)))
        return values

    monkeypatch.setattr(SafetensorsFile, "read", watched_read)
    matrix.read(slice(100, 120))
    assert sizes == [("1", 12), ("2", 8)]


def test_opening_a_model_looks_each_expert_up_once_and_reads_none(tmp_path, monkeypatch):
    lookups, get = [], TensorStore._get
    monkeypatch.setattr(TensorStore, "_get", lambda self, name: lookups.append(name) or get(self, name))
    counts = []
    for num_experts in (4, 44):
        folder = save_model(tmp_path / str(num_experts), "qwen3_moe", num_local_experts=num_experts)
        with monkeypatch.context() as patch:
            patch.delattr(SafetensorsFile, "read")
            Checkpoint(folder)
        counts.append(len(lookups))
        lookups.clear()
    assert counts[1] - counts[0] == 40 * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, r"lack the tensor model.layers.1.mlp.experts.4.up_proj.weight"),
        (lambda tensor: tensor[1:], r"experts.4.up_proj.weight .* \[55, 80\], .* \[56, 80\]"),
        (lambda tensor: tensor.half(), r"experts.4.up_proj.weight .* torch.float16"),
    ],
)
def test_one_damaged_expert_is_named(qwen, tmp_path, change, message):
    tensors, name = tensors_of(qwen), "model.layers.1.mlp.experts.4.up_proj.weight"
    changed = change(tensors.pop(name))
    with pytest.raises(NybbleError, match=message):
        Checkpoint(with_tensors(qwen, tmp_path / "damaged", tensors | ({} if changed is None else {name: changed})))


def test_more_experts_than_the_config_has_are_refused(qwen, tmp_path):
    tensors = tensors_of(qwen)
    router = "model.layers.1.mlp.gate.weight"
    folder = with_tensors(qwen, tmp_path / "fewer", tensors | {router: tensors[router][:5]})
    edit_json(folder / "config.json", num_experts=5, num_local_experts=...)
    with pytest.raises(NybbleError, match=r"experts\.5\..* has no place for"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok to 7, but it must be at most 6"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts .* at most"),
        ("mixtral", {"num_experts": 4}, "num_experts to 4, but num_local_experts, which means the same, is 6"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("glm4_moe", {"n_group": 4}, "n_group to 4, but 6 experts must form"),
        ("glm4_moe", {"topk_group": 1}, "topk_group to 1, but .* fewer than a token's 3"),
        ("glm4_moe", {"num_nextn_predict_layers": 10**9}, "num_nextn_predict_layers"),
        ("gpt_oss", {"swiglu_limit": -1}, "swiglu_limit"),
    ],
)
def test_impossible_settings_of_experts_are_refused_by_name(family, changes, message):
    with pytest.raises(NybbleError, match=message):
        read_layout(tiny_config(family).to_dict() | changes)


def test_only_every_nth_layer_has_experts_with_a_sparse_step():
    config = tiny_config("qwen3_moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    with torch.device("meta"):
        theirs = [hasattr(layer.mlp, "experts") for layer in transformers.AutoModel.from_config(config).layers]
    assert [layer.sites[-1].is_routed for layer in read_layout(config.to_dict()).spec.layers] == theirs


def test_inspect_gives_the_parameters_that_a_token_uses(qwen, tiny, capsys):
    summary = nybble.inspect(qwen)
    assert summary["num_parameters"] == sum(tensor.numel() for tensor in tensors_of(qwen).values())
    assert summary["num_parameters"] - summary["num_active_parameters"] == (6 - 2) * 3 * 56 * 80
    assert nybble.inspect(qwen, config_only=True)["num_active_parameters"] == summary["num_active_parameters"]
    print_summary(summary)
    assert "Experts   6 in each of 1 layers; a token uses 2" in capsys.readouterr().out
    dense = nybble.inspect(tiny)
    assert dense["experts"] is None and dense["num_active_parameters"] == dense["num_parameters"]


def test_the_memory_plan_splits_experts_and_has_room_for_each_choice_of_each_token():
    def ranks(top_k, tensor_size):
        layout = read_layout(tiny_config("mixtral", num_experts_per_tok=top_k).to_dict())
        shapes = {module: shape for part in layout.parts() for module, shape in layout.matrices(part).items()}
        sizes = {module: PaperMatrix(shape, 6 * 72 * 80 * ("experts" in module)) for module, shape in shapes.items()}
        workload = Workload(on_gpu=False, activation_bytes=4, max_num_batched_tokens=100)
        return plan_memory(PaperModel(layout, sizes), workload, tensor_size, [10**9] * tensor_size).ranks

    (two,), (five,) = ranks(2, 1), ranks(5, 1)
    gate_up_activation_and_output = 3 * 72 + 80
    assert five.working_bytes - two.working_bytes >= 100 * 4 * (5 - 2) * gate_up_activation_and_output
    expert_bytes = 2 * 3 * 6 * 72 * 80
    assert [two.weights_bytes - rank.weights_bytes for rank in ranks(2, 2)] == [expert_bytes // 2] * 2


@pytest.mark.parametrize(
    "weight_format", [WeightFormat(bits=4, group_size=32), WeightFormat(type="trellis", bits=3, group_size=512)]
)
def test_the_memory_plan_counts_experts_as_a_gpu_lays_them_out(weight_format):
    config = tiny_config("mixtral", num_hidden_layers=1, hidden_size=512, intermediate_size=704)  # Gemma 4's experts'
    layout = read_layout(config.to_dict())
    shapes = {module: shape for part in layout.parts() for module, shape in layout.matrices(part).items()}
    experts = {module: shape for module, shape in shapes.items() if "experts" in module}
    others = {module: PaperMatrix(shape, 0) for module, shape in shapes.items()}
    sizes = {module: matrix_size(shape, weight_format) for module, shape in experts.items()}

    def planned_bytes(matrices):
        return plan_memory(PaperModel(layout, matrices), Workload(), 1, [10**9]).ranks[0].weights_bytes

    cpu = torch.device("cpu")
    weights = [random_weight(weight_format, shape, cpu) for shape in experts.values()]
    actual_bytes = sum(repack(weight, cpu, torch.float16).nbytes for weight in weights)
    assert actual_bytes > 1.04 * sum(size.nbytes for size in sizes.values())
    assert planned_bytes(others | sizes) - planned_bytes(others) == pytest.approx(actual_bytes, rel=0.002)
