"""Every setting of every format gives the weights that were packed, whole and split over ranks."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import nybble
from nybble_kernels.cpu.backend import CpuBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from nybble_model.nn.decoder import Decoder
from nybble_model.outline import Outline
from nybble_model.planning.sharding import make_shard
from nybble_model.planning.stages import weight_sizes
from tests.model.formats import samples as s
from tests.model.formats.cases import BNB, CASES, write_case
from tests.model.formats.samples import DOWN, Q, edit_tensors, logprobs, write_sample
from tests.models import edit_json

IDS = list(range(3, 96, 7))
EMBEDDING = "model.embed_tokens"


def check_weights(folder, truth, tolerance=0.0):
    checkpoint = Checkpoint(folder)
    for module, weights in truth.items():
        error = (dense_matrix(checkpoint.matrices[module], torch.float32) - weights).abs().max()
        assert error <= tolerance * weights.abs().max(), module
    return checkpoint


def test_the_packers_give_the_words_that_the_real_tools_give():
    def unsigned(words):
        return [word & 0xFFFFFFFF for word in words.flatten().tolist()]

    assert unsigned(s.stream(torch.arange(32)[None] % 8, 3)) == [0x88FAC688, 0xC688FAC6, 0xFAC688FA]
    assert unsigned(s.stream(torch.tensor([[0, 2, 4, 6, 1, 3, 5, 7]]), 4)) == [0x75316420]
    n, k = torch.arange(256)[:, None], torch.arange(4)
    values = (3 * k + n + n // 32) % 16
    for tile, known in [(32, [0x36251403, 0x47362514, 0xD0CFBEAD]), (64, [0x69472503, 0x7A583614, 0xD0BE9C7A])]:
        words = s.flute(16 * values[:, ::2] + values[:, 1::2], 4, tile).view(torch.int32)
        assert unsigned(words[[0, 1, 32], [0, 0, 1]]) == known


@pytest.mark.parametrize("name", CASES)
def test_a_setting_gives_its_weights_whole_and_on_three_ranks(name, tmp_path):
    truth = write_case(tmp_path / "model", name)
    # fp32 scales round to fp16, as do expanded weights. A rotation rounds in fp32.
    tolerance = 2**-11 if name.startswith(("bnb", "nvfp4", "hqq-axis")) else 1e-5 if name.startswith("higgs") else 0
    checkpoint = check_weights(tmp_path / "model", truth, tolerance)
    assert Outline(tmp_path / "model").nbytes == checkpoint.nbytes
    expected = logprobs(Checkpoint(nybble.export(tmp_path / "model", tmp_path / "dense")), IDS)
    for tensor_size in (1, 3):
        assert (logprobs(checkpoint, IDS, tensor_size) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["gptq-16", "gptq-48", "awq-gemm-16", "ct-16", "hqq-16"])
def test_groups_of_a_multiple_of_16_are_taken_as_they_are(name, tmp_path):
    truth = write_case(tmp_path, name)
    checkpoint = Checkpoint(tmp_path)
    assert not checkpoint.notes
    for module in (Q, DOWN):
        matrix = checkpoint.matrices[module]
        assert matrix.transform is None
        assert matrix.read().codes.nbytes == truth[module].numel() // 2


def test_an_embedding_can_have_groups_of_16(tmp_path):
    settings = s.ct_settings() | {"config_groups": {"all": s.ct_group(["Linear", "Embedding"], group_size=16)}}
    make = partial(s.compressed, group=16)
    checkpoint = check_weights(tmp_path / "model", write_sample(tmp_path / "model", settings, make, {EMBEDDING: make}))
    expected = logprobs(Checkpoint(nybble.export(tmp_path / "model", tmp_path / "dense")), IDS)
    assert (logprobs(checkpoint, IDS) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("size", [1e-6, 1e8])
def test_scales_beyond_fp16s_range_lose_nothing(size, tmp_path):
    make = partial(s.compressed, dtype=torch.bfloat16, shuffled=True, size=size)
    check_weights(tmp_path, write_sample(tmp_path, s.ct_settings(), make))
    make = partial(s.fp8, block=(0, 0), size=size)
    check_weights(tmp_path, write_sample(tmp_path, {"quant_method": "fp8"}, make))


@pytest.mark.parametrize(("name", "role"), [("gptq-4-act-order", "mlp"), ("gptq-rows-symmetric", "all")])
def test_ranks_share_out_act_order_and_per_row_layers(name, role, tmp_path):
    settings, make, _ = CASES[name]
    # Each rank's share of every size is whole tiles on any instruction set, so that no padding is counted.
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_key_value_heads": 4, "vocab_size": 512}
    write_sample(tmp_path, settings, make, **sizes)
    checkpoint = Checkpoint(tmp_path)
    shard = make_shard(checkpoint.spec, 4, [0, 1], 1)
    loaded = Decoder(CpuBackend(num_threads=1), checkpoint, shard).nbytes
    kept_whole = checkpoint.matrices["model.layers.0.self_attn.o_proj"].nbytes if role == "mlp" else 0
    assert loaded == pytest.approx((checkpoint.nbytes + 3 * kept_whole) / 4, rel=0.2)
    assert loaded == pytest.approx(
        weight_sizes(checkpoint, shard, 4).of(0, 1, has_embedding=True, has_head=True), rel=0.2
    )


@pytest.mark.parametrize(
    ("file", "settings", "weights"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64}, "gptq_model-4bit-64g.safetensors"),
        ("quantize_config.json", {"wbits": 4, "group_size": 64, "model_file_base_name": "mine"}, "mine.bin"),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "model_file_base_name": "renamed"}, "model.pt"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}, "awq-w4.pt"),
    ],
)
def test_old_settings_and_file_names_are_found(file, settings, weights, tmp_path):
    truth = write_sample(tmp_path, None, s.awq if "w_bit" in settings else partial(s.gptq, sym=True))
    edit_tensors(tmp_path, lambda _: {f"{Q}.g_idx": None, f"{Q}.bias": torch.zeros(128).half()})
    (tmp_path / file).write_text(json.dumps(settings))
    if not weights.endswith(".safetensors"):
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pickled")
        (tmp_path / "pickled").replace(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / weights)
    assert not check_weights(tmp_path, truth).notes


def test_the_hqq_librarys_pickle_with_quantized_statistics(tmp_path):
    truth = write_sample(tmp_path, None, None, tie_word_embeddings=True)
    modules = {
        name.removesuffix(".weight"): {"weight": t} for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    modules["lm_head"] = modules[EMBEDDING]
    modules[Q], truth[Q] = s.hqq_entry(128, 128, bits=3)

    meta, _ = s.hqq_entry(128, 192)
    inner, scale = s.hqq_entry(384, 1, bits=8, group=128, axis=0)
    zero_codes, whole = torch.randint(256, (384, 1)), {"scale": torch.tensor(1 / 16), "zero": torch.tensor(-8.0)}
    codes = torch.randint(16, (384, 64))
    del meta["W_q"], meta["scale"], meta["zero"]
    meta |= {"scale_q": inner.pop("W_q"), "meta_scale": inner, "zero_q": zero_codes.byte()}
    meta["meta_zero"] = inner | whole | {"group_size": None}
    modules[DOWN] = {"W_q": s.hqq_slabs(codes, 4)[0], "meta": meta, "bias": None}
    truth[DOWN] = ((codes - (zero_codes + 8) / 16) * scale).view(128, 192)

    torch.save(modules, tmp_path / "qmodel.pt")
    (tmp_path / "model.safetensors").unlink()
    checkpoint = check_weights(tmp_path, truth, 2**-11)
    assert checkpoint.format == "hqq" and checkpoint.spec.tie_word_embeddings


def test_mixed_widths_skipped_modules_and_a_quantized_head(tmp_path):
    dynamic = {r"+:.*down_proj": {"bits": 8, "group_size": -1}, r".*[qk]_proj": {"bits": 2}, r"-:.*k_proj": {}}
    special = {DOWN: partial(s.gptq, bits=8, group=-1), Q: partial(s.gptq, bits=2), Q.replace("q_", "k_"): None}
    truth = write_sample(
        tmp_path, s.gptq_settings(dynamic=dynamic, lm_head=True), s.gptq, special | {"lm_head": s.gptq}
    )
    checkpoint = check_weights(tmp_path, truth)
    assert not checkpoint.notes and Outline(tmp_path).nbytes == checkpoint.nbytes

    groups = {"class": s.ct_group(["Linear", "Embedding"]), "name": s.ct_group([Q], num_bits=2)}
    groups["pattern"] = s.ct_group(["re:.*(q|down)_proj"], num_bits=8)
    special = {DOWN: partial(s.compressed, bits=8), Q: partial(s.compressed, bits=2), EMBEDDING: s.compressed}
    settings = s.ct_settings() | {"config_groups": groups, "ignore": ["re:.*k_proj", "lm_head"]}
    truth = write_sample(tmp_path, settings, s.compressed, special | {Q.replace("q_", "k_"): None})
    checkpoint = check_weights(tmp_path, truth)
    assert not checkpoint.notes and Outline(tmp_path).nbytes == checkpoint.nbytes


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, apart", "head quantized"])
def test_a_tied_head_however_it_is_stored(stored, tmp_path):
    special = {"lm_head": s.gptq} if stored == "head quantized" else {}
    truth = write_sample(tmp_path, s.gptq_settings(), s.gptq, special)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    if is_tied := stored in ("embedding", "head", "both"):
        del truth["lm_head"]
        first, second = (None if stored == other else truth[EMBEDDING].half() for other in ("head", "embedding"))
        edit_tensors(tmp_path, lambda _: {f"{EMBEDDING}.weight": first, "lm_head.weight": second})
    checkpoint = check_weights(tmp_path, truth)
    assert checkpoint.spec.tie_word_embeddings == is_tied and bool(checkpoint.notes) == (stored == "both, apart")


@pytest.mark.parametrize("is_packed", [True, False])
def test_awq_divides_neox_activations_by_their_scales(is_packed, tmp_path):
    down, divisors = "gpt_neox.layers.0.mlp.dense_4h_to_h", (torch.rand(192) + 0.5).half()
    truth = write_sample(tmp_path / "model", s.awq_settings(), s.awq, {} if is_packed else {down: None}, "gpt_neox")
    changes = {"gpt_neox.layers.0.mlp.act.scales": divisors, "embed_out.weight": None}
    edit_tensors(tmp_path / "model", lambda old: changes | {"lm_head.weight": old["embed_out.weight"]})
    checkpoint = check_weights(tmp_path / "model", truth | {down: truth[down] / divisors}, 1e-6)
    expected = logprobs(Checkpoint(nybble.export(tmp_path / "model", tmp_path / "dense")), IDS)
    assert (logprobs(checkpoint, IDS, 2) - expected).abs().max() < 1e-3


def test_gpt2s_packed_matrices_are_not_transposed_again(tmp_path):
    check_weights(tmp_path, write_sample(tmp_path, BNB, s.bnb, None, "gpt2", **s.GPT2_SIZES), 2**-11)


def test_flute_files_from_before_tune_metadata(tmp_path):
    settings = {key: value for key, value in s.higgs_settings().items() if key != "tune_metadata"}
    truth = write_sample(tmp_path, settings, s.higgs, intermediate_size=128, num_key_value_heads=4)
    edit_tensors(tmp_path, lambda _: {f"{module}.num_sms_packed": torch.tensor(108) for module in truth})
    check_weights(tmp_path, truth, 1e-5)


@pytest.mark.parametrize(
    ("settings", "make", "special", "note"),
    [
        (s.gptq_settings(sym=True), partial(s.gptq, sym=True, version=2), {}, "version 2's"),
        (s.gptq_settings(sym=True), s.gptq, {}, "have zero points, which are used"),
        (s.gptq_settings(), s.gptq, {Q: None}, "q_proj is dense, against what the settings say"),
        (s.awq_settings(modules_to_not_convert=["mlp"]), s.awq, {}, "is quantized.*2 more"),
        (s.gptq_settings(group=8), partial(s.gptq, group=8), {}, "Groups of 8 are padded to 16"),
        (s.ct_settings() | {"kv_cache_scheme": {"num_bits": 8}}, s.compressed, {}, "also quantizes the KV cache"),
        (s.hqq_settings(axis=0), partial(s.hqq, axis=0), {}, "expanded to 16 bits"),
    ],
)
def test_what_loads_in_spite_of_something_says_so(settings, make, special, note, tmp_path, caplog):
    checkpoint = check_weights(tmp_path, write_sample(tmp_path, settings, make, special), 2**-11)
    assert checkpoint.notes == caplog.messages and re.search(note, caplog.text)


def test_a_zero_of_0_in_version_1_wraps_with_a_warning(tmp_path):
    def make(n, k):
        codes, scales, zeros, _, weights = s.affine(n, k, 4, 64)
        return {"qweight": s.stream(codes, 4).T, "qzeros": s.stream((zeros.T - 1) % 16, 4), "scales": scales.T}, weights

    assert "zero points were 0" in check_weights(tmp_path, write_sample(tmp_path, s.gptq_settings(), make)).notes[0]
