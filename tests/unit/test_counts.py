"""Reading an answer's counts where it has no timings, as a stock server's may not."""

import pytest
from llamasup.proxy.records.counts import read_counts


@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        (
            b'{"usage":{"cache_read_input_tokens":7,"input_tokens":3,"output_tokens":0}}',
            b'{"usage":{"output_tokens":5}}',
        ),
        (
            b"",
            b'{"usage":{"input_tokens":10,"output_tokens":5,"details":{"cached_tokens":7}}}',
        ),
    ],
)
def test_the_usage_of_each_dialect(opening, ending):
    quoted = rb'{"text":"\"timings\":{\"predicted_n\":1}"}'
    assert read_counts(opening, [ending, quoted]) == (10, 7, 5, None)
