"""Whether a server for any CPU, such as a wheel's, is as fast as one built for this machine."""

import dataclasses
import json

from bench import wire
from bench.fronts import Bench, one_token
from bench.tables import Table, against, interleaved
from llamasup.binary.backend import Backend
from llamasup.binary.build import BuildRequest, build
from llamasup.binary.pin import load_pin

NATIVE = "native build"
_WORK = {"prompt": list(range(100, 228)), "n_predict": 32, "ignore_eos": True}


def portable(bench: Bench) -> Table:
    """SmolLM2 on the binary of --server, beside the native build"""
    native = build(load_pin(), BuildRequest(Backend.CPU), lambda _: None)

    def measure(subject: Bench) -> dict[str, float]:
        # Each round has new processes, since two of the same binary differ in speed too.
        with subject.direct(bench.real) as front:
            wire.until_answered(front.port, one_token())
            (body,) = wire.ask_together(front.port, [wire.request("/completion", _WORK)])
        timings = json.loads(body)["timings"]
        return {
            "Prompt tokens a second": timings["prompt_per_second"],
            "Output tokens a second": timings["predicted_per_second"],
        }

    subjects = {NATIVE: dataclasses.replace(bench, binary=native), "--server": bench}
    table = interleaved(subjects, bench.rounds, measure)
    return table | {
        f"{row}, % of the native build's": against(columns, NATIVE, lambda a, b: 100 * a / b)
        for row, columns in table.items()
    }
