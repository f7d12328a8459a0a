import copy
import itertools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import nybble
from nybble import NybbleError
from nybble_quantize.torch_modules.attention import UnfusedAttention
from nybble_quantize.torch_modules.layer import PackedLayer
from nybble_quantize.torch_modules.linear import PackedLinear
from tests.builders import randn
from tests.models import save_model


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def packed_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedLinear)}


def mlp():
    return nn.Sequential(nn.Linear(100, 70), nn.ReLU(inplace=True), nn.Linear(70, 30, bias=False))


def tiny_clip():
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = tower | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    vision = tower | {"image_size": 16, "patch_size": 4}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).eval()


def test_a_clip_runs_packed_and_comes_back_from_its_file_the_same(tmp_path):
    model, batch = tiny_clip(), {"input_ids": torch.randint(50, (3, 7)), "pixel_values": randn(3, 3, 16, 16)}
    expected = model(**batch).image_embeds
    nybble.quantize_module(model, 4, overrides=["visual_projection=8", "text_model.*.fc2=dense"], calibration=[batch])
    layers = packed_layers(model)
    assert len(layers) == 24 and layers["visual_projection"].record.bits == 8
    output = model(**batch)
    assert 0 < error(output.image_embeds, expected) < 0.15

    nybble.save_module(model, tmp_path / "clip.safetensors")
    for twin in (nybble.load_module(tiny_clip(), tmp_path / "clip.safetensors"), copy.deepcopy(model)):
        assert torch.equal(twin(**batch).logits_per_image, output.logits_per_image)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_layer_multiplies_by_the_weight_that_it_shows_and_passes_gradients(bits):
    source, x = nn.Linear(100, 70), randn(2, 5, 100).requires_grad_()
    layer = nybble.quantize_module(source, bits, activations="float")
    before = copy.deepcopy(layer.state_dict())
    y = layer(x)
    assert error(y, x @ layer.weight.T + layer.bias) < 1e-5 and error(layer.weight, source.weight) < 1.7 * 2**-bits
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0, equal_nan=True)
    assert error(torch.autograd.grad(y.sum(), x)[0][0, 0], layer.weight.sum(0)) < 1e-5
    assert layer(x[:0]).shape == (0, 5, 70) and layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_calibration_loses_less():
    model, x = mlp(), randn(600, 8) @ randn(8, 100, seed=1) + 0.1 * randn(600, 100, seed=2)
    plain, calibrated = (nybble.quantize_module(copy.deepcopy(model), 3, calibration=c) for c in (None, x.split(200)))
    assert error(calibrated(x), model(x)) < 0.6 * error(plain(x), model(x))


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 20, "vdim": 12}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_attention_equals_torchs_in_every_form_of_call(settings):
    source = nn.MultiheadAttention(32, 4, **settings).eval()
    for parameter in source.parameters():
        parameter.data.normal_(std=0.3)
    ours = UnfusedAttention(source)
    for batch, mask_kind, padded, need_weights in itertools.product((0, 3), range(3), (0, 1), (False, True)):
        q, k, v = (
            torch.randn(*([n] if not batch else [batch, n] if source.batch_first else [n, batch]), width)
            for n, width in [(5, 32), (6, source.kdim), (6, source.vdim)]
        )
        padding = (torch.arange(6) > 3).expand(*[batch] * bool(batch), 6)
        options = {
            "attn_mask": [None, torch.ones(5, 6).triu(1).bool(), torch.randn(4 * (batch or 1), 5, 6)][mask_kind],
            "key_padding_mask": (-9.0 * padding if mask_kind == 2 else padding) if padded else None,
            "need_weights": need_weights,
            "average_attn_weights": bool(padded),
        }
        torch.testing.assert_close(ours(q, k, v, **options), source(q, k, v, **options), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_torchs_encoder_runs_on_packed_attention_and_never_reads_a_dense_weight(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2).eval()
    x, padding = randn(2, 9, 64), torch.arange(9).expand(2, 9) > 7
    expected = model(x, src_key_padding_mask=padding)[:, :8]
    assert len(packed_layers(nybble.quantize_module(model, 8))) == 12
    monkeypatch.delattr(PackedLayer, "weight")
    assert 0 < error(model(x, src_key_padding_mask=padding)[:, :8], expected) < 0.02


def test_a_shared_layer_stays_shared_and_gpt2s_layers_count_as_linear():
    shared = nn.Linear(8, 8)
    model, x = nn.Sequential(shared, shared, transformers.pytorch_utils.Conv1D(5, 8)), randn(3, 8)
    expected = model(x)
    nybble.quantize_module(model, 8)
    assert model[0] is model[1] and isinstance(model[2], PackedLinear) and error(model(x), expected) < 0.03


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "bits cannot be 7"),
        ({"overrides": ["nowhere=8"]}, "matches no matrix"),
        ({"calibration": []}, "reached no linear layer"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(settings, message):
    model = nn.TransformerEncoderLayer(32, 4, 32)
    before = list(model.modules())
    with pytest.raises(NybbleError, match=message):
        nybble.quantize_module(model, **settings)
    assert list(model.modules()) == before


def test_a_wrong_file_or_model_is_refused(tmp_path):
    nybble.save_module(nybble.quantize_module(mlp()), path := tmp_path / "m.safetensors")
    with pytest.raises(NybbleError, match="no linear layer like '0'"):
        nybble.load_module(nn.Sequential(nn.Linear(100, 71)), path)
    with pytest.raises(NybbleError, match=r"differ in 3\.bias"):
        nybble.load_module(mlp().append(nn.LayerNorm(30)), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(NybbleError, match="Cannot read"):
        nybble.load_module(mlp(), path)


@pytest.mark.parametrize(
    ("family", "settings", "overrides"),
    [
        ("llama", {}, []),
        ("gpt2", {}, ["*=dense", "h.1.attn.c_proj=8"]),
    ],
)
def test_transformers_refuses_a_saved_model_of_which_only_a_part_was_given(tmp_path, family, settings, overrides):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "dense", family, **settings))
    nybble.quantize_module(model.base_model, overrides=overrides)
    model.save_pretrained(tmp_path / "packed")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    with pytest.raises(NybbleError, match="only a part was given|same model"):
        nybble.inspect(tmp_path / "packed")


def test_packed_and_dense_state_dicts_are_not_taken_for_each_other():
    packed = nybble.quantize_module(mlp())
    for model, other in [(mlp(), packed), (packed, mlp())]:
        with pytest.raises(RuntimeError, match=r"0\.weight"):
            model.load_state_dict(other.state_dict(), strict=False)
    twin = nybble.quantize_module(mlp())
    twin.load_state_dict(packed.state_dict())
    assert torch.equal(twin(randn(2, 100)), packed(randn(2, 100)))


def test_saving_replaces_only_a_file_that_it_wrote(tmp_path):
    model = nybble.quantize_module(mlp())
    save_file(mlp().state_dict(), tmp_path / "dense.safetensors")
    (tmp_path / "m.draft").write_text("notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(NybbleError, match="not a file from save_module"):
            nybble.save_module(model, path)
    for _ in range(2):
        nybble.save_module(model, tmp_path / "m")
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "m"} == before


@pytest.mark.parametrize("method", ["auto", "rtn", "hqq", "higgs", "gptq", "awq"])
def test_each_method_has_its_own_format_and_comes_back_from_its_file(method, tmp_path):
    dense, x = mlp(), randn(300, 100)
    calibration = [x] if method in ("gptq", "awq") else None
    model = nybble.quantize_module(copy.deepcopy(dense), 4, method=method, calibration=calibration)
    record = model[0].record
    assert (record.type == "codebook") == (method == "higgs")
    assert (record.transform is not None) == (method in ("auto", "higgs", "awq"))
    assert 0 < error(model(x), dense(x)) < 0.2
    nybble.save_module(model, tmp_path / "m")
    assert torch.equal(nybble.load_module(mlp(), tmp_path / "m")(x), model(x))


@hypothesis_settings(max_examples=25)
@given(st.sampled_from(["auto", "hqq", "higgs"]), st.sampled_from([2, 3, 4, 8]), st.integers(1, 150), st.integers(2, 9))
def test_running_a_layer_changes_none_of_the_values_that_it_saves(method, bits, num_inputs, num_outputs):
    source = nn.Linear(num_inputs, num_outputs)
    source.weight.data[0] = 0
    layer = nybble.quantize_module(source, bits, method=method)
    before = layer.matrix.packed_weight().weight.dequantize()
    layer(randn(1, num_inputs))
    assert torch.equal(layer.matrix.packed_weight().weight.dequantize(), before)


@pytest.mark.parametrize(
    "arguments",
    [
        {"model": "org/name"},
        {"bits": "4"},
        {"group_size": None},
        {"method": "best"},
        {"method": "gptq"},
        {"overrides": [8]},
        {"activations": 8},
        {"progress": "no"},
        {"calibration": 5},
        {"calibration": "some text"},
        {"calibration": {"input": torch.zeros(100)}},
        {"calibration": [torch.zeros(100)], "method": "hqq"},
    ],
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(NybbleError, match=next(iter(arguments))):
        nybble.quantize_module(**{"model": mlp()} | arguments)


@pytest.mark.parametrize("function", [nybble.save_module, nybble.load_module])
def test_a_wrong_argument_of_saving_and_loading_is_named(function, tmp_path):
    with pytest.raises(NybbleError, match="^model cannot be"):
        function(tmp_path / "m", mlp())
    with pytest.raises(NybbleError, match="^path cannot be"):
        function(mlp(), 5)
