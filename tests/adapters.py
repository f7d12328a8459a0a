"""Random LoRA adapters that PEFT itself saves, and its log-probabilities with them."""

import warnings

import peft
import torch
import transformers


def load_dense(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def runnable_linears(model):
    """The full names of a model's linear layers, but for those beside which no adapter runs."""
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    refused = (
        "lm_head",
        "embed_out",
        "kv_b_proj",
        "per_layer_model_projection",
        ".gate",
        "router.proj",
        "router.layer",
    )
    return [name for name, module in model.named_modules() if isinstance(module, kinds) and not name.endswith(refused)]


def save_adapter(base, folder, *, seed=0, model=None, **options):
    """An adapter that changes each layer's output by about a third. By default it has rank 4, on all linear layers."""
    model = model or load_dense(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": runnable_linears(model)} | options)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of GPT-2's transposed weights, and of saved embeddings
        adapted = peft.get_peft_model(model, config)
        for name, parameter in adapted.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                parameter.normal_(std=0.45 / parameter.shape[1] ** 0.5)
        adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logprobs(base, adapter, ids):
    """[len(ids), vocab], in float32."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.PeftModel.from_pretrained(load_dense(base), adapter)
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def chosen(logprobs, ids):
    """The log-probability of each token after the first."""
    return logprobs[range(len(ids) - 1), ids[1:]]


def scored(llm, ids, **options):
    """`chosen`, from an `LLM`."""
    return torch.tensor(llm.generate(ids, max_tokens=0, echo=True, logprobs=0, **options).logprobs[1:])
