"""Our grammar check agrees with the real parser, which a request can reach without harm."""

import pytest

from llamasup.binary.pin import load_pin
from llamasup.binary.source import prepare_source
from llamasup.options.grammar import grammar_fault

GRAMMARS = [
    'root ::= "a"',
    'root ::=\r\n  "a" | # why\r\n  b\r\nb ::= [^\\]a-z\\x41]+ .? "\\u00e9"{2,3}\r\n',
    'root ::= ( "a"\n | "b"\n )* end\nend ::= | "c"',
    'root ::= "(" root ")" | "a"{ 1 , }',
    'root ::= <[5]> !<[6]> "日本"',
    'root ::= "a"**',
    'root ::= "a',
    "root ::= [a",
    'root ::= ("a"',
    'root ::= "\\q"',
    'root ::= "\\x4"',
    'root = "a"',
    'root ::= "a"\n | "b"',
    'root ::= my_rule\nmy_rule ::= "a"',
    "root ::= missing",
    'start ::= "a"',
    'root ::= * "a"',
    'root ::= "a"{3,2}',
    'root ::= "a"{,2}',
    'root ::= root "a" | "b"',
    'root ::= "a"? other\nother ::= (root) "b"',
    "# nothing but a comment",
]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_the_verdict_is_the_servers(served, grammar):
    response = served.http.post(
        "/completion", json={"prompt": "a", "n_predict": 1, "grammar": grammar}
    )
    assert (grammar_fault(grammar) is None) == (response.status_code == 200), response.text


def test_upstreams_samples_pass():
    samples = list((prepare_source(load_pin(), print) / "grammars").glob("*.gbnf"))
    assert samples
    assert {path.name: grammar_fault(path.read_text()) for path in samples} == {
        path.name: None for path in samples
    }
