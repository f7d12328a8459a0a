"""Has llama.cpp write the files in fixtures/ from tiny random models, and records what it computes from them.

    python -m tests.model.gguf.make_fixtures LLAMA_CPP_SOURCE LLAMA_CPP_BINARIES [NAME ...]

The log-probabilities come from a copy of each file that llama-quantize expanded to F32. They are then free of
llama.cpp's rounding of activations, and can be compared closely.
"""

import contextlib
import copy
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from tests.models import TEMPLATE, held_out_prose, save_random

FIXTURES = Path(__file__).with_name("fixtures")
IDS = [(7 * index * index + 3 * index) % 43 + 2 for index in range(30)]
LENGTHS = (3, 30)  # of the starts of IDS after which the next token's log-probabilities are recorded
CHAT = "chat-Q4_K_M"
CHAT_TEXTS = [
    "<|im_start|>user\nIt's 1234 naïve cats!  \n\n 你好<|im_end|>\n<|im_start|>assistant\n",
    '<think>the one</think><tool_call>{"name": "f"}</tool_call>',
]

_BASE = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_ONE_LAYER = {"num_hidden_layers": 1}
_HEADS = {"head_dim": 8}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 32}
_GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.4,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.7}
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _HEADS | {"sliding_window": 9, "query_pre_attn_scalar": 8}
_GEMMA4 = _HEADS | _WINDOW | {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [9.0] * 3}
_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 900.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_CONV = {"layer_types": ["conv", "full_attention"]}
_LATENT = _GROUPED_EXPERTS | {
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "scoring_func": "sigmoid",
}

# By the name of the file: the model's type and settings, which are only such as GGUF can state.
MODELS = {
    "llama": ("llama", _ONE_LAYER | {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama-experts": ("mixtral", _ONE_LAYER | _EXPERTS),
    "mistral3": (
        "ministral3",
        _ONE_LAYER
        | _HEADS
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", _ONE_LAYER | _GRANITE),
    "granitemoe": ("granitemoe", _ONE_LAYER | _GRANITE | _EXPERTS),
    "qwen2": ("qwen2", _ONE_LAYER | {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", _ONE_LAYER | {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", _ONE_LAYER | _HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.5}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 48,
            "final_logit_softcapping": 2.5,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "phi3": (
        "phi3",
        {
            **_ONE_LAYER,
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "partial_rotary_factor": 0.75,
            "rope_parameters": _LONGROPE,
        },
    ),
    "olmo2": ("olmo2", _ONE_LAYER),
    # One base for both kinds of layer, as in the published models, since llama.cpp ignores a second.
    "olmo2-windows": ("olmo3", _WINDOW | {"rope_scaling": _YARN | {"rope_theta": 500_000.0}}),
    "olmoe": ("olmoe", _ONE_LAYER | _QWEN_EXPERTS | {"num_key_value_heads": 4}),
    "glm4": ("glm4", _ONE_LAYER | _HEADS),
    "glm4moe": ("glm4_moe", _HEADS | _GROUPED_EXPERTS | {"attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": ("gpt_oss", _HEADS | _WINDOW | _EXPERTS | {"rope_parameters": _YARN | {"truncate": True}}),
    "gptneox": ("gpt_neox", _ONE_LAYER | {"rotary_pct": 0.5}),
    "gpt2": ("gpt2", _ONE_LAYER | {"max_position_embeddings": 32, "n_ctx": 32}),
    "qwen35": ("qwen3_5_text", _DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA_NET | _QWEN_EXPERTS | _SHARED),
    "qwen3next": (
        "qwen3_next",
        _DELTA_NET | _QWEN_EXPERTS | _SHARED | {"rope_parameters": {"rope_theta": 900.0, "partial_rotary_factor": 0.5}},
    ),
    "lfm2": ("lfm2", _CONV | {"intermediate_size": 48, "block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", _CONV | _QWEN_EXPERTS | {"num_dense_layers": 1}),
    "deepseek2": ("deepseek_v3", _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    # Wide enough for the K types, and with a whole tokenizer. It is split in two.
    CHAT: ("llama", _ONE_LAYER | {"vocab_size": 288, "hidden_size": 256, "head_dim": 16, "initializer_range": 0.08}),
}


def save_source(name, folder):
    """Save the model, with a tokenizer that has all bytes only if it is the one for chats."""
    model_type, settings = MODELS[name]
    settings = copy.deepcopy(_BASE | settings | ({"tie_word_embeddings": True} if name == CHAT else {}))
    save_random(folder, transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(model_type, **settings))

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=settings["vocab_size"] - 7,
        special_tokens=["<|im_start|>", "<|endoftext|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet() if name == CHAT else [],
        limit_alphabet=256 if name == CHAT else 30,
        show_progress=False,
    )
    tokenizer.train_from_iterator([held_out_prose()[:5000]], trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
    wrapped.chat_template = TEMPLATE.replace("<|start|>", "<|im_start|>").replace("<|end|>", "<|im_end|>")
    wrapped.save_pretrained(folder)


def convert(source, name, folder, output):
    """Run convert_hf_to_gguf.py's classes. They know tokenizers by a hash, so they are told what ours is."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import gguf
    from conversion import TextModel, get_model_class

    model_class = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0], mmproj=False)
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    model_class.set_vocab = TextModel._set_vocab_gpt2
    getattr(model_class, "Ministral3Model", model_class).set_vocab = TextModel._set_vocab_gpt2
    model_class.no_mtp = True
    joins = {"fuse_qkv": name in ("llama", "qwen3moe"), "fuse_gate_up_exps": name == "qwen35moe"}
    split = {"split_max_tensors": 6} if name == CHAT else {}
    converter = model_class(folder, gguf.LlamaFileType.ALL_F32, output, model_name="tiny", eager=True, **joins, **split)
    if name == "gptneox":  # transformers no longer keeps this key
        converter.hparams["rotary_pct"] = MODELS[name][1]["rotary_pct"]
    converter.write()


@contextlib.contextmanager
def llama_server(binaries, model):
    """Gives a function that posts JSON to a server of that model."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t 1 -c 256 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup --no-jinja"
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen([binaries / "llama-server", "-m", model, *flags.split()], stdout=log, stderr=log)

        def post(route, **body):
            while server.poll() is None:
                url = f"http://127.0.0.1:{port}/{route}"
                try:
                    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
                        return json.load(response)
                except urllib.error.URLError as error:
                    if getattr(error, "code", 503) != 503:  # which means that it is still loading
                        raise
                    time.sleep(0.1)
            log.seek(0)
            raise RuntimeError(log.read().decode()[-1000:])

        try:
            yield post
        finally:
            server.kill()
            server.wait()


def next_logprobs(post, ids, vocab_size):
    answer = post("completion", prompt=ids, n_predict=1, n_probs=vocab_size, cache_prompt=False, grammar='root ::= "e"')
    by_id = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    return [by_id[token_id] for token_id in range(vocab_size)]


def first_file(folder, name):
    return min([*folder.glob(f"{name}.gguf"), *folder.glob(f"{name}-00001-of-*.gguf")])


def make(source, binaries, name, scratch):
    def quantize(*arguments):
        subprocess.run([binaries / "llama-quantize", *arguments, "1"], check=True, capture_output=True)

    save_source(name, scratch / name)
    convert(source, name, scratch / name, scratch / f"{name}.gguf")
    if name == CHAT:
        quantize("--keep-split", first_file(scratch, name), FIXTURES / f"{name}.gguf", "Q4_K_M")
    else:
        recipe = "MXFP4_MOE" if name == "gpt-oss" else "Q4_0"
        quantize(first_file(scratch, name), FIXTURES / f"{name}.gguf", recipe)
    quantize("--allow-requantize", first_file(FIXTURES, name), scratch / "expanded.gguf", "F32")
    with llama_server(binaries, scratch / "expanded.gguf") as post:
        vocab_size = (_BASE | MODELS[name][1])["vocab_size"]
        recorded = {name: np.float32([next_logprobs(post, IDS[:length], vocab_size) for length in LENGTHS])}
        for index, text in enumerate(CHAT_TEXTS if name == CHAT else []):
            recorded[f"text-{index}"] = np.int32(post("tokenize", content=text, add_special=True)["tokens"])
    path = FIXTURES / "recorded.npz"
    np.savez(path, **(dict(np.load(path)) if path.exists() else {}) | recorded)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for chosen in sys.argv[3:] or MODELS:
            make(Path(sys.argv[1]), Path(sys.argv[2]), chosen, Path(temporary))
