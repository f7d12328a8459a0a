"""Files that llama.cpp wrote give the log-probabilities that it computed from them, and work in our commands."""

import gguf
import numpy as np
import pytest
import torch

import nybble
from nybble import LLM, NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.sharding import Shard
from nybble_model.planning.stages import weight_sizes
from nybble_model.storage.folder import ModelFolder, read_config
from nybble_model.storage.gguf.architectures import ARCHITECTURES
from nybble_model.storage.gguf.header import read_model
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.job.kinship import find_other_base
from nybble_quantize.job.scored_models import ReadModel
from tests.builders import relative_error
from tests.model.gguf.files import CHAT_FILE, RECORDED, changed, contents, write_gguf
from tests.model.gguf.make_fixtures import CHAT, FIXTURES, IDS, LENGTHS, MODELS, first_file, save_source
from tests.processes import serving
from tests.ranks import logits_in_steps, logits_on_threads

# llama.cpp takes GELU from a table of fp16 values, and we hold latent attention's expansion in fp16.
TOLERANCES = dict.fromkeys(("gemma2", "gemma3", "gemma4", "gemma4-experts", "gpt2", "gptneox", "deepseek2"), 0.01)
MESSAGES = [{"role": "user", "content": "Hello"}]


def logprobs_of(path):
    ops = ReferenceBackend(kv_dtype=torch.float32)
    return logits_in_steps(ops, Checkpoint(path), IDS, [range(len(IDS))]).log_softmax(-1)


def gap_from_llama_cpp(logits, name):
    ours = logits.log_softmax(-1)[[length - 1 for length in LENGTHS]]
    return float((ours - torch.from_numpy(RECORDED[name])).abs().max())


def test_every_architecture_has_a_fixture_and_a_row_in_the_manual():
    manual = (FIXTURES.parents[3] / "docs" / "gguf.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in manual for name in ARCHITECTURES)
    assert {read_model(first_file(FIXTURES, name)).architecture_name for name in MODELS} == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_are_llama_cpps(name):
    assert gap_from_llama_cpp(logprobs_of(first_file(FIXTURES, name)), name) < TOLERANCES.get(name, 1e-4)


@pytest.mark.parametrize("name", [CHAT, "llama-experts", "gpt-oss", "qwen35moe", "deepseek2"])
def test_two_tensor_ranks_on_the_native_kernels_give_them_too(name):
    checkpoint = Checkpoint(first_file(FIXTURES, name))
    logits = logits_on_threads(checkpoint, 2, [0, checkpoint.spec.num_layers], IDS)
    assert gap_from_llama_cpp(logits, name) < TOLERANCES.get(name, 1e-3)


def test_the_memory_plan_counts_the_scales_that_a_gpu_widens():
    checkpoint = Checkpoint(first_file(FIXTURES, CHAT))
    shard = Shard.whole(checkpoint.spec)
    on_cpu, on_gpu = (weight_sizes(checkpoint, shard, 2, on_gpu=on_gpu).layers[-1] for on_gpu in (False, True))
    assert on_gpu - on_cpu == 160 * 12 + 32 * 14  # a superblock of Q4_K gains 12 bytes, and one of Q6_K 14


@pytest.mark.parametrize("name", ["gpt2", "qwen35"])
def test_a_dense_file_is_read_like_a_quantized_one(name, tmp_path):
    """GPT-2's own files are transposed, and Qwen3.5's converter reorders columns."""
    metadata, tensors = contents(name)
    dense = {key: gguf.dequantize(data, raw_type) for key, (data, raw_type) in tensors.items()}
    path = write_gguf(tmp_path / "dense.gguf", metadata, dense)
    assert relative_error(logprobs_of(path), logprobs_of(FIXTURES / f"{name}.gguf")) < 1e-5


def test_experts_whose_gate_and_up_are_joined_and_a_draft_head_change_nothing(tmp_path):
    tensors = contents("olmoe")[1]
    (gate, raw_type), (up, _) = (tensors[f"blk.0.ffn_{name}_exps.weight"] for name in ("gate", "up"))
    changes = {
        "blk.0.ffn_gate_up_exps.weight": (np.concatenate([gate, up], axis=1), raw_type),
        "blk.0.ffn_gate_exps.weight": ...,
        "blk.0.ffn_up_exps.weight": ...,
        "blk.1.nextn.enorm.weight": np.ones(32, np.float32),
    }
    path = changed("olmoe", tmp_path, {"olmoe.block_count": 2, "olmoe.nextn_predict_layers": 1}, changes)
    assert torch.equal(logprobs_of(path), logprobs_of(FIXTURES / "olmoe.gguf"))


@pytest.mark.parametrize(("name", "stored_norm"), [("qwen35moe", 0.5), ("deepseek2", 1.5)])
def test_the_block_after_the_last_is_the_draft_head(name, stored_norm, tmp_path):
    last_block = {key: tensor for key, tensor in contents(name)[1].items() if key.startswith("blk.1.")}
    head = {key.replace("blk.1.", "blk.2."): tensor for key, tensor in last_block.items()}
    head["blk.2.nextn.eh_proj.weight"] = np.eye(32, 64, dtype=np.float32)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        head[f"blk.2.nextn.{norm}.weight"] = np.full(32, 1.5, np.float32)
    path = changed(name, tmp_path, {f"{name}.block_count": 3, f"{name}.nextn_predict_layers": 1}, head)

    model = Checkpoint(path)
    drafter = model.open_draft_head()
    for own, same in zip(drafter.layout.matrices(0), model.layout.matrices(1), strict=True):
        assert torch.equal(drafter.matrices[own].read().dequantize(), model.matrices[same].read().dequantize())
    assert (drafter.vectors[f"{model.layout.draft_head.hidden_norm.module}.weight"].read() == stored_norm).all()
    with LLM(path, device="cpu", speculative_config={"method": "mtp"}, progress=False) as llm:
        assert llm.generate(IDS, temperature=0, max_tokens=4).token_ids[0] == RECORDED[name][-1].argmax()


@pytest.mark.parametrize(("name", "num_layers", "width"), [("gemma3", 62, 48), ("gemma3", 26, 32), ("gemma2", 46, 48)])
def test_gemma_27b_is_known_by_its_depth_and_scales_its_scores_differently(name, num_layers, width, tmp_path):
    sizes = {
        "block_count": num_layers,
        "embedding_length": 96,
        "attention.head_count": 2,
        "attention.key_length": 32,
    }
    path = changed(name, tmp_path, {f"{name}.{key}": value for key, value in sizes.items()})
    assert read_layout(read_config(path)).spec.layers[0].sublayers[0].mixer.score_scale == width**-0.5


@pytest.mark.parametrize(("stated", "gain"), [(0.878, 1 + 0.1 * np.log(16)), (1.5, 1.5)])
def test_vllms_attn_factor_is_not_taken_for_yarns_gain(stated, gain, tmp_path):
    path = changed("qwen2", tmp_path, {"qwen2.rope.scaling.yarn_attn_factor": stated})
    assert read_layout(read_config(path)).spec.layers[0].sublayers[0].mixer.rotary.gain == pytest.approx(gain)


def test_llm_chats_with_the_files_own_template_and_stops_where_llama_cpp_does():
    with LLM(CHAT_FILE, device="cpu", progress=False) as llm:
        assert llm.tokenizer.render_chat(MESSAGES) == "<|im_start|>user\nHello<|im_end|>\n"
        end_of_turn = llm.tokenizer.added_ids["<|im_end|>"]  # the file's end-of-sequence token is another
        assert llm.chat(MESSAGES, logit_bias={end_of_turn: 100}, max_tokens=5).finish_reason == "stop"
        best = llm.generate(IDS, temperature=0, max_tokens=1).token_ids
        assert best == [RECORDED[CHAT][-1].argmax()]


def test_a_server_answers_from_any_part_of_a_split_model():
    with serving(str(CHAT_FILE).replace("00001-of", "00002-of"), "--quantization", "gguf") as server:
        reply = server.client.chat.completions.create(
            model=server.name, messages=MESSAGES, extra_body={"guided_choice": ["yes", "no"]}
        )
        assert reply.choices[0].message.content in ("yes", "no")
        assert b'format="gguf"' in server.request("/metrics")[1]


def test_inspect_names_each_matrixs_block_type():
    summary = nybble.inspect(CHAT_FILE, device_memory="8GB")
    assert (summary["format"], summary["model_type"]) == ("gguf", "llama")
    assert summary["layers"]["model.embed_tokens"]["block_type"] == "Q6_K"
    assert summary["layers"]["model.layers.0.self_attn.q_proj"]["block_type"] == "Q4_K"
    assert summary["plan"]


def test_eval_scores_a_file_against_the_model_that_it_was_made_from(tmp_path):
    save_source(CHAT, tmp_path)
    scores = nybble.evaluate(CHAT_FILE, against=tmp_path, windows=1, seq_len=64, progress=False)
    assert 0 < scores["kl"] < 0.1


def test_compare_knows_whether_a_file_was_made_from_a_model(tiny, tmp_path):
    save_source(CHAT, tmp_path)
    file, original, other = (ReadModel(ModelFolder(path=path, name="")) for path in (CHAT_FILE, tmp_path, tiny))
    tools = Tokenizer(CHAT_FILE), ExactBackend(torch.device("cpu"))
    assert find_other_base(file, original, *tools) is None
    assert "other names or shapes" in find_other_base(file, other, *tools)


@pytest.mark.parametrize(
    "call",
    [
        lambda output: nybble.quantize(CHAT_FILE, output, progress=False),
        lambda output: nybble.export(CHAT_FILE, output, format="dense"),
        lambda output: nybble.inspect(CHAT_FILE, bits=4),
        lambda output: nybble.sensitivity(CHAT_FILE, progress=False),
        lambda output: nybble.push(CHAT_FILE.parent, "me/model"),
        lambda output: LLM(CHAT_FILE, bits=4, progress=False),
    ],
)
def test_what_needs_the_original_refuses_gguf_by_name(call, tmp_path):
    with pytest.raises(NybbleError, match="GGUF format, which nybble serves and measures only as it is"):
        call(tmp_path / "output")
