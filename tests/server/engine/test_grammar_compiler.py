"""Grammars are converted and compiled away from the steps, and only for as long as somebody waits."""

import psutil
import pytest
from llguidance import gbnf_to_lark

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine import grammar_compiler
from nybble_server.engine.grammar_compiler import GrammarCompiler
from nybble_server.engine.grammar_matcher import GrammarMatcher
from nybble_server.engine.grammar_trial import try_grammar
from tests.models import VOCAB
from tests.processes import has_ended, wait_for

ENDLESS = "\n" * 250_000 + "x"  # the converter's search for Lark is quadratic in empty lines
GBNF = """root ::= item ("," ws item)*
# a comment
item ::= number | "[" root "]"
number ::= digit+ frac?
frac ::= "." digit{1,3}
digit ::= [0-9]
ws ::= [ \\t]*
"""


@pytest.fixture
def compiler(tiny):
    return GrammarCompiler(Tokenizer(tiny).to_json(), VOCAB)


def trials():
    children = [child for child in psutil.Process().children() if not has_ended(child)]
    return [child for child in children if "grammar_trial" in " ".join(child.cmdline())]


def test_gbnf_gets_the_rules_that_llguidances_converter_gives():
    ours, theirs = try_grammar(GBNF, 60, lambda: True), gbnf_to_lark.gbnf_to_lark(GBNF)
    assert sorted(filter(None, ours.splitlines())) == sorted(filter(None, theirs.splitlines()))


def test_a_long_chain_of_gbnf_rules_is_converted_within_the_limit():
    chain = "".join(f"r{index} ::= r{index + 1}\n" for index in range(8000))
    assert 'R8000: "a"' in try_grammar(f'root ::= "b"\n{chain}r8000 ::= "a"', grammar_compiler.MAX_CPU_S, lambda: True)


@pytest.mark.parametrize(("grammar", "cause"), [("root ::= (", "line 1"), ("root ::= other", "'other' not found")])
def test_bad_gbnf_is_refused_with_the_converters_reason(compiler, grammar, cause):
    assert cause in compiler.submit(grammar, []).result().cause


def test_slow_grammars_hold_up_no_quick_one_and_stop_when_nobody_waits(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_CPU_S", 600)
    slow = [compiler.submit(ENDLESS[: -length - 1] + "x", []) for length in (0, 1, *range(190_000, 190_005))]
    twin = compiler.submit(ENDLESS, [])
    assert isinstance(compiler.submit('start: "a"', []).result(), GrammarMatcher)
    assert all(future.cancel() for future in slow)
    wait_for(lambda: len(trials()) == 1)
    assert twin.cancel()
    wait_for(lambda: not trials())
