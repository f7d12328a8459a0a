import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from nybble_kernels.packing import WIDTHS
from nybble_model.tokenizer import Tokenizer
from nybble_quantize import texts
from tests.models import SHAPES, logprob_gap, random_ids, save_model, transformers_logprobs

FEW = {"samples": 4, "seq_len": 64, "progress": False}


def served_gap(checkpoint, tmp_path):
    """Our kernels on the packed weights, against transformers on their dense export."""
    dense = nybble.export(checkpoint, tmp_path / "dense")
    return logprob_gap(LLM(checkpoint, device="cpu", activations="float", dtype="float32"), dense, random_ids(100))


@pytest.mark.parametrize("family", SHAPES)
def test_every_family_serves_what_it_exports(family, tmp_path):
    source = save_model(tmp_path / "source", family, dtype=torch.bfloat16)
    checkpoint = nybble.quantize(source, tmp_path / "packed", bits=6, **FEW)
    assert served_gap(checkpoint, tmp_path) < 1e-4
    assert nybble.inspect(checkpoint)["evidence"]["kl"] < 0.05


def test_more_bits_lose_less_and_every_width_serves(tiny, tmp_path):
    losses = []
    for bits in WIDTHS:
        checkpoint = nybble.quantize(tiny, tmp_path / f"{bits}" / "packed", method="rtn", bits=bits, progress=False)
        assert served_gap(checkpoint, checkpoint.parent) < 1e-4
        summary = nybble.inspect(checkpoint)
        widths = [summary["layers"][n]["bits"] for n in ("model.layers.0.mlp.up_proj", "model.embed_tokens", "lm_head")]
        assert widths == [bits, max(bits, 4), max(bits, 6)]
        losses.append(summary["evidence"]["kl"])
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.005


def test_a_tied_embedding_is_stored_once_at_8_bits(tmp_path):
    source = save_model(tmp_path / "source", tie_word_embeddings=True)
    layers = nybble.inspect(nybble.quantize(source, tmp_path / "packed", **FEW))["layers"]
    assert layers["model.embed_tokens"]["bits"] == 8 and "lm_head" not in layers


def test_the_evidence_is_what_transformers_measures(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble_quantize.evidence._CHUNK_LOGITS", 1 << 17)  # several chunks of this small vocabulary
    monkeypatch.setattr("nybble_quantize.evidence.MAX_TOKENS", 1024)
    checkpoint = nybble.quantize(tiny, tmp_path / "packed", **FEW)
    dense = nybble.export(checkpoint, tmp_path / "dense")
    windows = texts.make_windows(texts.read_rows(texts.HELD_OUT), Tokenizer(tiny), count=4, length=256)
    p, q = (torch.cat([transformers_logprobs(model, w)[:-1] for w in windows]) for model in (tiny, dense))
    targets = [token for window in windows for token in window[1:]]
    expected = {
        "num_tokens": len(targets),
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "perplexity": math.exp(-q[range(len(q)), targets].mean()),
        "original_perplexity": math.exp(-p[range(len(p)), targets].mean()),
    }
    evidence = nybble.inspect(checkpoint)["evidence"]
    assert {name: evidence[name] for name in expected} == pytest.approx(expected, rel=2e-3)


def test_the_same_command_writes_the_same_weights(tiny, packed, tmp_path):
    again = nybble.quantize(tiny, tmp_path / "again", group_size=64, samples=8, seq_len=128, progress=False)
    for shard in packed.glob("*.safetensors"):
        assert shard.read_bytes() == (again / shard.name).read_bytes()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.layers.1.input_layernorm.weight"])
def test_a_nan_in_the_source_is_named_and_leaves_no_output(tiny_copy, tmp_path, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(tiny_copy / "model.safetensors").items()}
    tensors[name][3] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    with pytest.raises(NybbleError, match=f"{name} holds NaN"):
        nybble.quantize(tiny_copy, tmp_path / "packed", **FEW)
    assert list(tmp_path.iterdir()) == [tiny_copy]


def test_one_short_sentence_of_calibration_warns_and_still_works(tiny, tmp_path):
    (tmp_path / "short.txt").write_text("Hello there.")
    summary = nybble.inspect(nybble.quantize(tiny, tmp_path / "packed", calibration=tmp_path / "short.txt"))
    assert summary["recipe"]["calibration"]["num_tokens"] == len(Tokenizer(tiny).encode("Hello there."))
    assert "use more text" in summary["cost"]["notes"][-1] and summary["evidence"]["kl"] < 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "--bits cannot be 7.*2, 3, 4, 5, 6, 8"),
        ({"group_size": 48}, "--group-size cannot be 48"),
        ({"method": "magic"}, "--method cannot be 'magic'"),
        ({"samples": 0}, "--samples cannot be 0"),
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
    monkeypatch.setattr("nybble_quantize.pipeline.free_memory_bytes", lambda: 1000)
    with pytest.raises(NybbleError, match="needs about .* of memory.*--samples"):
        nybble.quantize(tiny, tmp_path / "packed")


def test_nothing_is_quantized_twice(packed, tmp_path):
    with pytest.raises(NybbleError, match="already quantized"):
        nybble.quantize(packed, tmp_path / "twice")
    with pytest.raises(NybbleError, match="already quantized. Leave out --bits"):
        LLM(packed, bits=4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_calibration_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    chat = [{"role": "user", "content": "b"}]
    lines = [json.dumps({"text": "é\u2028a"}, ensure_ascii=False), "", json.dumps({"messages": chat}), ""]
    for name, text, rows in [("a.JSONL", lines, ["é\u2028a", chat]), ("a.txt", ["é", "a", ""], ["é\na"])]:
        (tmp_path / name).write_bytes(newline.join(text).encode(encoding))
        assert texts.read_rows(tmp_path / name) == rows


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2 has neither"),
        ("a.jsonl", b"{", "line 1 is not valid JSON"),
        ("a.csv", b"text\na", "not read"),
    ],
)
def test_unreadable_calibration_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(NybbleError, match=message):
        texts.read_rows(tmp_path / name)
