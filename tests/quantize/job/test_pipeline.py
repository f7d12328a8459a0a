import errno
import html
import math
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from nybble_kernels.cpu.native import supported_isas
from nybble_kernels.packing import WIDTHS
from nybble_model.storage import writer
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.data.windows import spread_windows
from nybble_quantize.job import layer_quantizer
from nybble_quantize.job.recipe import METHODS
from nybble_quantize.quality.summary_lines import format_kl
from tests.models import held_out_prose, logprob_gap, random_ids, save_model, transformers_logprobs
from tests.quantize import second_device

FEW = {"samples": 4, "seq_len": 64, "progress": False}


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 1024)


def settings_for(method):
    return {"method": method, **(FEW if METHODS[method].calibrates else {"progress": False})}


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def transformers_figures(original, dense, windows):
    p, q = (torch.cat([transformers_logprobs(model, w)[:-1] for w in windows]) for model in (original, dense))
    targets = [token for window in windows for token in window[1:]]
    window_kls = (p.exp() * (p - q)).sum(-1).view(len(windows), -1).mean(-1)
    figures = {
        "num_tokens": len(targets),
        "kl": window_kls.mean().item(),
        "kl_stderr": window_kls.std().item() / math.sqrt(len(windows)),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "perplexity": math.exp(-q[range(len(q)), targets].mean()),
        "original_perplexity": math.exp(-p[range(len(p)), targets].mean()),
    }
    return {name: pytest.approx(figure, rel=2e-3) for name, figure in figures.items()}


def served_gap(checkpoint, tmp_path):
    """Our kernels on the packed weights, against transformers on their dense export."""
    dense = nybble.export(checkpoint, tmp_path / "dense")
    return logprob_gap(LLM(checkpoint, device="cpu", activations="float", dtype="float32"), dense, random_ids(100))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_serves_what_it_exports(tiny, tmp_path, method):
    checkpoint = nybble.quantize(tiny, tmp_path / "packed", bits=3.5, **settings_for(method))
    assert served_gap(checkpoint, tmp_path) < 1e-4


def test_more_bits_lose_less_and_every_width_serves(tiny, tmp_path):
    losses = []
    for bits in WIDTHS:
        checkpoint = nybble.quantize(
            tiny, tmp_path / f"{bits}" / "packed", method="rtn", bits=bits, allocation="uniform", progress=False
        )
        assert served_gap(checkpoint, checkpoint.parent) < 1e-4
        summary = nybble.inspect(checkpoint)
        widths = [summary["layers"][n]["bits"] for n in ("model.layers.0.mlp.up_proj", "model.embed_tokens", "lm_head")]
        assert widths == [bits, max(bits, 4), max(bits, 6)]
        losses.append(summary["evidence"]["kl"])
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.005


def test_a_tied_embedding_is_stored_once_at_8_bits_unless_allocated(tmp_path):
    source = save_model(tmp_path / "source", tie_word_embeddings=True)
    uniform, allocated = (
        nybble.inspect(nybble.quantize(source, tmp_path / how, allocation=how, **FEW))
        for how in ("uniform", "measured")
    )
    assert uniform["layers"]["model.embed_tokens"]["bits"] == 8 and "lm_head" not in uniform["layers"]
    assert allocated["layers"]["model.embed_tokens"]["bits"] < 8 and served_gap(tmp_path / "measured", tmp_path) < 1e-4


def test_the_size_follows_fractional_bits_and_is_counted_truly(tiny, tmp_path):
    summaries = [nybble.inspect(nybble.quantize(tiny, tmp_path / f"{b}", bits=b, **FEW)) for b in (6, 6.25, 6.5)]
    sizes = [summary["bits_per_weight"] for summary in summaries]
    assert sizes == pytest.approx([6.5, 6.75, 7], abs=0.1)
    stored = sum(t.nbytes for path in (tmp_path / "6").glob("*.safetensors") for t in load_file(path).values())
    assert sizes[0] == pytest.approx(8 * stored / summaries[0]["num_parameters"])


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_sensitivity_predicts_the_loss_from_that_matrix_alone(family, tmp_path):
    source = save_model(tmp_path / "source", family, initializer_range=0.05)
    options = {"method": "rtn", "allocation": "measured", "calibration": corpora.HELD_OUT, **FEW, "samples": 32}
    predicted = nybble.inspect(nybble.quantize(source, tmp_path / "all", **options))["sensitivities"]
    for module in [name for name in predicted if "layers.1" not in name]:
        alone = nybble.quantize(
            source, tmp_path / module, overrides=["*=dense", f"{module}=4"], method="rtn", progress=False
        )
        assert 0.4 < nybble.inspect(alone)["evidence"]["kl"] / predicted[module] < 2.5, module


def test_overrides_fix_layers_and_the_last_wins(tiny, tmp_path):
    overrides = ["layers.0.*=6:32", "0.self_attn.k_proj=dense", "lm_head=8", "embed_tokens=dense"]
    layers = nybble.inspect(nybble.quantize(tiny, tmp_path / "q", bits=3, overrides=overrides, **FEW))["layers"]
    up = layers["model.layers.0.mlp.up_proj"]
    assert (up["bits"], up["group_size"], layers["lm_head"]["bits"]) == (6, 32, 8)
    assert layers["model.layers.0.self_attn.k_proj"]["type"] == layers["model.embed_tokens"]["type"] == "dense"
    assert served_gap(tmp_path / "q", tmp_path) < 1e-4


@pytest.mark.parametrize("target", ["gptq", "compressed-tensors"])
def test_a_target_gives_a_checkpoint_that_exports_to_it(tmp_path, target):
    source = save_model(tmp_path / "source", hidden_size=64, intermediate_size=192, dtype=torch.float16)
    checkpoint = nybble.quantize(source, tmp_path / "packed", target=target, **FEW)
    exported = nybble.export(checkpoint, tmp_path / "exported", format=target)
    assert nybble.evaluate(exported, against=checkpoint, windows=1, progress=False)["kl"] < 1e-6


def test_fit_gives_the_largest_checkpoint_with_which_a_server_holds_the_load(tiny, tmp_path, monkeypatch):
    load, sizes = {"max_model_len": 256, "max_num_seqs": 4}, []
    with pytest.raises(NybbleError, match="Even at the fewest bits.*--max-model-len \\d+ or less"):
        nybble.quantize(tiny, tmp_path / "none", fit="505.1MB", samples=0, **load)
    for megabytes in (5.55, 5.6):
        folder = nybble.quantize(tiny, tmp_path / f"{megabytes}", fit=f"{500 + megabytes}MB", samples=0, **load)
        sizes.append(nybble.inspect(folder)["bits_per_weight"])
        monkeypatch.setattr("nybble_server.worker.memory_meter.free_memory_bytes", lambda n=megabytes, **_: n * 1e6)
        limits = LLM(folder, device="cpu", **load)._engine.workers.limits
        assert limits.num_blocks * limits.block_size >= 4 * 256
    assert sizes[1] - sizes[0] == pytest.approx(8 * 0.9 * 50_000 / nybble.inspect(tiny)["num_parameters"], rel=0.15)


def test_the_evidence_and_eval_are_what_transformers_measures(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "nybble_quantize.calibration.vocabulary._CHUNK_LOGITS", 1 << 17
    )  # several chunks of this small vocabulary
    checkpoint, tokenizer = nybble.quantize(tiny, tmp_path / "packed", **FEW), Tokenizer(tiny)
    dense = nybble.export(checkpoint, tmp_path / "dense")
    windows = spread_windows(corpora.read_rows(corpora.HELD_OUT), tokenizer, count=4, length=256)
    expected = transformers_figures(tiny, dense, windows)
    assert nybble.inspect(checkpoint)["evidence"] == expected | {"text": "built-in held-out text"}

    (tmp_path / "a.txt").write_text(text := " \n" + held_out_prose(), encoding="utf-8")
    ids, options = tokenizer.encode(text), {"windows": 2, "seq_len": 200, "progress": False}
    expected = transformers_figures(tiny, dense, [ids[:200], ids[200:400]])
    figures = nybble.evaluate(checkpoint, tmp_path / "a.txt", **options)
    assert {key: figures[key] for key in expected} == expected and figures["text"] == "a.txt"
    assert nybble.evaluate(dense, tmp_path / "a.txt", **options)["kl"] == expected["kl"]
    (dense / "nybble_origin.json").unlink()  # which names its original
    alone = nybble.evaluate(dense, tmp_path / "a.txt", **options)
    assert alone["kl"] is None and alone["perplexity"] == expected["perplexity"]


def test_the_report_and_the_card_hold_the_figures_and_keep_names_as_text(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / (name := "<img src=x>|[a](b)"))
    summary = nybble.inspect(nybble.quantize(source, tmp_path / "q", **FEW))
    report, card = ((tmp_path / "q" / file).read_text(encoding="utf-8") for file in ("report.html", "README.md"))
    for page in (report, card):
        assert f"{summary['evidence']['kl']:.4f}" in page and f"{summary['bits_per_weight']:.2f} bits" in page
        assert f"standard error {format_kl(summary['evidence']['kl_stderr'])}" in page
    assert all(module in report for module in summary["layers"]) and "http" not in report
    assert html.escape(name) in report and "<img" not in report and r"\<img src=x\>\|\[a\]" in card


@pytest.mark.parametrize("method", ["auto", "higgs"])
def test_a_run_stopped_at_any_write_resumes_to_the_same_bytes(tiny, tmp_path, monkeypatch, method):
    settings = settings_for(method) | {"overrides": ["1.mlp.up_proj=dense"]}
    expected, solved = shards(nybble.quantize(tiny, tmp_path / "whole", **settings)), []
    save, solve = writer.save_file, layer_quantizer.quantize_matrices

    def full_disk(tensors, path, **options):
        if f"model-{number:05}" in path.name:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, **options)

    monkeypatch.setattr(writer, "save_file", full_disk)
    monkeypatch.setattr(layer_quantizer, "quantize_matrices", lambda *arguments: solved.append(1) or solve(*arguments))
    for number in (1, 2, 3, 4):
        with pytest.raises(NybbleError, match="No space left.*resumes" if number > 1 else "No space left"):
            nybble.quantize(tiny, tmp_path / "q", **settings)
        assert not (tmp_path / "q").exists()
    (damaged,) = tmp_path.glob(".*/model-00003*.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    solved[:], number = [], 0
    assert shards(nybble.quantize(tiny, tmp_path / "q", **settings)) == expected
    assert len(solved) == 5  # the damaged layer's four, and the head
    assert {path.name for path in (tmp_path / "q").iterdir()} == {path.name for path in (tmp_path / "whole").iterdir()}


def test_a_run_killed_while_it_fills_an_existing_folder_can_be_repeated(tiny, tmp_path, monkeypatch):
    move = shutil.move

    def interrupted(path, target):
        if path.name == "config.json":
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", interrupted)
        nybble.quantize(tiny, tmp_path, samples=0, progress=False)
    monkeypatch.delattr(layer_quantizer, "quantize_matrices")  # nothing may be solved again
    assert nybble.inspect(nybble.quantize(tiny, tmp_path, samples=0, progress=False))["format"] == "nybble"
    assert not list(tmp_path.glob("*journal*"))
    with pytest.raises(NybbleError, match="already exists"):
        nybble.quantize(tiny, tmp_path, samples=0)


@pytest.mark.parametrize(
    ("method", "family"),
    [("auto", "llama"), ("auto", "gpt2"), ("awq", "gpt_neox"), ("higgs", "qwen3"), ("gptq", "mixtral")],
)
def test_every_tensor_follows_the_active_layer_to_a_second_device(tmp_path, monkeypatch, method, family):
    monkeypatch.setattr(
        "nybble_quantize.calibration.backends.supported_isas", lambda: ["portable"]
    )  # torch on the host too
    monkeypatch.setattr("nybble_quantize.methods.trellis.kernels_for", lambda *_, **__: None)
    source, settings = save_model(tmp_path / "source", family, num_hidden_layers=1), settings_for(method)
    nybble.quantize(source, tmp_path / "host", device="cpu", **settings)
    monkeypatch.setattr("nybble_quantize.job.pipeline.pick_device", lambda _: second_device.DEVICE)
    with second_device.SecondDevice() as mode:
        nybble.quantize(source, tmp_path / "device", **settings)
    assert mode.num_ops_there > 1000
    assert nybble.evaluate(tmp_path / "device", against=tmp_path / "host", windows=1, progress=False)["kl"] < 1e-6


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])
def test_calibration_sees_the_same_inputs_on_the_native_kernels_as_in_torch(tmp_path, monkeypatch, family):
    source, solve, hessians = save_model(tmp_path / "source", family), layer_quantizer.quantize_matrices, []

    def watched(matrices, schemes, inputs, *rest):
        hessians[-1] += [] if inputs.hessian is None else [inputs.hessian.clone()]
        return solve(matrices, schemes, inputs, *rest)

    monkeypatch.setattr(layer_quantizer, "quantize_matrices", watched)
    for isa in (supported_isas()[0], "portable"):
        monkeypatch.setattr("nybble_quantize.calibration.backends.supported_isas", lambda isa=isa: [isa])
        hessians.append([])
        nybble.quantize(source, tmp_path / isa, bits=8, allocation="uniform", **FEW)
    gaps = [float((native - plain).norm() / plain.norm()) for native, plain in zip(*hessians, strict=True)]
    assert len(gaps) >= 8 and 0 < max(gaps) < 0.05


def test_a_finished_layer_leaves_nothing_in_memory(tmp_path, monkeypatch):
    source, solve, made, alive = (
        save_model(tmp_path / "source", num_hidden_layers=6),
        layer_quantizer.quantize_matrices,
        [],
        [],
    )

    def watched(matrices, schemes, inputs, *rest):
        alive.append(sum(reference() is not None for reference in made))
        result = solve(matrices, schemes, inputs, *rest)
        made.extend(map(weakref.ref, [inputs.hessian, *(held.weight.codes for held in result[0].values())]))
        return result

    monkeypatch.setattr(layer_quantizer, "quantize_matrices", watched)
    nybble.quantize(source, tmp_path / "packed", **FEW)
    assert alive[5:9] == alive[-5:-1] and max(alive) < 10


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.layers.1.input_layernorm.weight"])
def test_a_nan_in_the_source_is_named_and_leaves_no_output(tiny_copy, tmp_path, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(tiny_copy / "model.safetensors").items()}
    tensors[name][3] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    with pytest.raises(NybbleError, match=f"{name} holds NaN"):
        nybble.quantize(tiny_copy, tmp_path / "packed", **FEW)
    assert list(tmp_path.iterdir()) == [tiny_copy]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_gradients_pass_a_relu(tmp_path, family):
    checkpoint = nybble.quantize(save_model(tmp_path / "source", family, hidden_act="relu"), tmp_path / "q", **FEW)
    assert min(nybble.inspect(checkpoint)["sensitivities"].values()) > 0 and served_gap(checkpoint, tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("module", "value"),
    [
        ("model.layers.0.input_layernorm", 5000),
        ("model.layers.1.mlp.up_proj", 3000),
        ("model.layers.1.mlp.up_proj", 1e7),
    ],
)
def test_a_huge_weight_is_kept_as_it_is(tiny_copy, tmp_path, module, value):
    tensors = {key: tensor.clone() for key, tensor in load_file(tiny_copy / "model.safetensors").items()}
    tensors[f"{module}.weight"].view(-1)[3] = value
    save_file(tensors, tiny_copy / "model.safetensors")
    summary = nybble.inspect(nybble.quantize(tiny_copy, tmp_path / "q", **FEW))
    stored = {key: tensor for path in (tmp_path / "q").glob("*.safetensors") for key, tensor in load_file(path).items()}
    assert torch.equal(stored[f"{module}.weight"], tensors[f"{module}.weight"])
    assert served_gap(tmp_path / "q", tmp_path) < 1e-3
    assert any(f"{module} stays dense" in note for note in summary["cost"]["notes"]) == ("proj" in module)


def test_one_short_sentence_of_calibration_warns_and_still_works(tiny, tmp_path):
    (tmp_path / "short.txt").write_text("Hello there.")
    summary = nybble.inspect(nybble.quantize(tiny, tmp_path / "packed", calibration=tmp_path / "short.txt"))
    assert summary["recipe"]["calibration"]["num_tokens"] == len(Tokenizer(tiny).encode("Hello there."))
    assert "use more text" in summary["cost"]["notes"][-1] and summary["evidence"]["kl"] < 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 9}, "^bits cannot be 9.*1.5 to 8"),
        ({"bits": math.nan}, "^bits cannot be nan"),
        ({"bits": 3.5, "allocation": "uniform"}, "needs one of the widths"),
        ({"bits": 4, "fit": "24GB"}, "both set the size"),
        ({"fit": "lots"}, "--fit cannot be 'lots'"),
        ({"max_num_seqs": 4}, "the load for --fit"),
        ({"overrides": ["lm_head"]}, "--override cannot be 'lm_head'"),
        ({"overrides": ["head=8"]}, "matches no matrix"),
        ({"method": "hqq", "target": "gptq"}, "fractional zero points"),
        ({"target": "gptq"}, "multiples of 32"),
        ({"group_size": 48}, "^group_size cannot be 48"),
        ({"method": "magic"}, "^method cannot be 'magic'"),
        ({"samples": 0, "method": "gptq"}, "--samples cannot be 0"),
        ({"seq_len": 999}, "exceeds the model's context. Use 256"),
        ({"method": "rtn", "calibration": "a.txt"}, "uses no calibration"),
        ({"calibration": "absent.txt"}, "Cannot read absent.txt"),
    ],
)
def test_bad_settings_are_refused(tiny, tmp_path, settings, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(tiny, tmp_path / "packed", **settings)
    assert not list(tmp_path.iterdir())


def test_too_little_memory_is_refused_before_the_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble_quantize.job.memory.free_memory_bytes", lambda: 1000)
    with pytest.raises(NybbleError, match="needs about .* of memory.*--samples"):
        nybble.quantize(tiny, tmp_path / "packed")


def test_running_out_of_memory_is_one_message_and_keeps_the_work_and_the_threads(tiny_copy, tmp_path, monkeypatch):
    torch.set_num_threads(1)
    with monkeypatch.context() as patch, pytest.raises(NybbleError, match="Memory ran out.*resumes"):
        patch.setattr(layer_quantizer.LayerQuantizer, "evidence", lambda _: torch.empty(2**60, dtype=torch.uint8))
        nybble.quantize(tiny_copy, tmp_path / "q", samples=0, progress=False)
    (tiny_copy / "nohup.out").touch()
    monkeypatch.delattr(layer_quantizer, "quantize_matrices")
    assert nybble.quantize(tiny_copy, tmp_path / "q", samples=0, progress=False) and torch.get_num_threads() == 1


def test_eval_finds_the_source_from_any_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny)
    monkeypatch.chdir(nybble.quantize(".", tmp_path / "q", samples=0, progress=False))
    assert nybble.evaluate(".", windows=1, progress=False)["kl"] > 0.01


def test_quantizing_at_load_takes_the_tokenizer_that_was_named(tiny, tiny_copy):
    (tiny_copy / "tokenizer.json").unlink()
    assert (
        LLM(tiny_copy, bits=4, tokenizer=str(tiny)).generate("a", max_tokens=2, ignore_eos=True).finish_reason
        == "length"
    )


def test_gpt2_is_refused_for_a_target_that_cannot_load_it(tmp_path):
    with pytest.raises(NybbleError, match="Use --target gptq"):
        nybble.quantize(save_model(tmp_path / "source", "gpt2"), tmp_path / "q", target="compressed-tensors")


def test_nothing_is_quantized_twice(packed, tmp_path):
    with pytest.raises(NybbleError, match="already quantized"):
        nybble.quantize(packed, tmp_path / "twice")
    with pytest.raises(NybbleError, match="already quantized. Leave out --bits"):
        LLM(packed, bits=4)
