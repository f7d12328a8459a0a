"""What is checked for each kind of sublayer, on the table's representatives.

The Triton back end's check is tests/kernels/triton/check_families.py, which needs a process of its own.
"""

import contextlib
import copy
from collections import defaultdict

import pytest
import torch

import nybble
from nybble import LLM
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.layer import MIXERS
from nybble_model.planning.sharding import Shard
from nybble_quantize.job import layer_quantizer
from nybble_server.engine.grammar_compiler import GrammarCompiler
from tests.builders import make_batch, relative_error
from tests.company import check_same_bits
from tests.families.table import REPRESENTATIVES, VOCAB, layout_of
from tests.models import logprob_gap, random_ids, save_model, transformers_logprobs
from tests.ranks import logits_on_threads, with_every_weight_type


@pytest.fixture(scope="module", params=REPRESENTATIVES)
def source(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param, dtype=torch.bfloat16)


class Calibrated:
    """A calibrated checkpoint, with the windows that calibration read and the statistics that each solve was given."""

    def __init__(self, source, output):
        self.statistics = {}
        solve, start = layer_quantizer.quantize_matrices, layer_quantizer.Calibrator

        def watched_solve(matrices, schemes, inputs, steps, experts):
            self.statistics |= dict.fromkeys(matrices, copy.deepcopy(inputs))  # solving uses them up
            return solve(matrices, schemes, inputs, steps, experts)

        def watched_start(windows, *arguments, **options):
            self.windows = windows
            return start(windows, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layer_quantizer, "quantize_matrices", watched_solve)
            patch.setattr(layer_quantizer, "Calibrator", watched_start)
            patch.setattr("nybble_quantize.calibration.backends.supported_isas", lambda: ["portable"])  # no rounding
            patch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 512)
            self.folder = nybble.quantize(source, output, bits=6, samples=4, seq_len=64, progress=False)


@pytest.fixture(scope="module")
def calibrated(source, tmp_path_factory):
    return Calibrated(source, tmp_path_factory.mktemp("calibrated"))


def site_inputs(folder, windows):
    """What each site reads when the whole decoder runs the windows: [num_tokens, K], by site."""
    checkpoint, seen = Checkpoint(folder), defaultdict(list)
    decoder = Decoder(ReferenceBackend(kv_dtype=torch.float32), checkpoint, Shard.whole(checkpoint.spec))
    num_groups = len(checkpoint.spec.cache_groups)
    for window in windows:
        batch = make_batch([range(len(window))], [[0, 1, 2, 3]], window, num_groups=num_groups)
        decoder(batch, decoder.new_kv_caches([4] * num_groups), lambda site, x, _: seen[site].append(x.values))
    return {site: torch.cat(parts) for site, parts in seen.items()}


def test_the_representatives_have_every_kind_of_sublayer():
    layers = [layer for family in REPRESENTATIVES for layer in layout_of(family).spec.layers]
    assert {type(sublayer.mixer) for layer in layers for sublayer in layer.sublayers} == MIXERS.keys()


def test_calibration_saw_the_inputs_that_the_decoder_computes(source, calibrated):
    quantized = site_inputs(calibrated.folder, calibrated.windows)
    assert list(quantized) == [site for site in Checkpoint(source).spec.sites() if not site.is_absorbed]
    for site, x in quantized.items():
        if site.stays_dense:
            continue
        x = torch.nn.functional.normalize(x.view(4, 64, -1, site.num_inputs), dim=-1)
        x[:, 0] *= 6.4**0.5  # a window's first token counts for a tenth of the window
        x = x.flatten(0, 2)
        for module in site.modules:
            assert relative_error(calibrated.statistics[module].hessian, x.T @ x / x.square().sum(0).mean()) < 1e-3, (
                module
            )


def test_a_calibrated_checkpoint_loses_little_and_serves_what_it_exports(calibrated, tmp_path):
    assert nybble.inspect(calibrated.folder)["evidence"]["kl"] < 0.05
    dense = nybble.export(calibrated.folder, tmp_path / "dense")
    llm = LLM(calibrated.folder, device="cpu", activations="float", dtype="float32")
    assert logprob_gap(llm, dense, random_ids(100)) < 1e-4


def test_every_split_of_every_weight_type_matches_transformers(source, calibrated, tmp_path):
    mixed = with_every_weight_type(source, tmp_path / "mixed", Checkpoint(calibrated.folder).manifest)
    ids = random_ids(30)
    for folder, dense in [(source, source), (mixed, nybble.export(mixed, tmp_path / "exported"))]:
        expected = transformers_logprobs(dense, ids)
        last = Checkpoint(folder).spec.num_layers
        one_each = [0, *range(last + 1), last]  # the embedding and the head have stages of their own too
        for tensor_size, boundaries in [(1, [0, last]), (2, [0, 1, last]), (3, [0, last]), (4, one_each)]:
            logits = logits_on_threads(Checkpoint(folder), tensor_size, boundaries, ids)
            assert relative_error(logits.log_softmax(-1), expected) < 1e-3, (folder.name, tensor_size)


def test_a_shared_prefix_is_reused_with_one_sequence_at_a_time_and_changes_no_answer(source):
    prompts = [random_ids(100) + random_ids(60, seed=seed) for seed in (1, 2, 3)]
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    cold = LLM(source, device="cpu", enable_prefix_caching=False)
    llm = LLM(source, device="cpu", max_num_seqs=1, max_num_batched_tokens=32)
    assert [llm.generate(prompt, **options) for prompt in prompts] == cold.generate(prompts, **options)
    num_hits = 1 if Checkpoint(source).spec.is_recurrent else 2  # the second prompt shows where a snapshot is needed
    assert llm._engine.scheduler.load.num_hit_tokens == num_hits * 96


def test_a_request_has_the_same_bits_in_a_crowd(calibrated):
    with contextlib.closing(LLM(calibrated.folder, device="cpu")) as llm:
        check_same_bits(llm._engine.workers, GrammarCompiler(llm.tokenizer.to_json(), VOCAB), seed=4)
