"""The generated options are those of the pinned binary."""

import subprocess

from generate_options import generated_files
from llamasup import Options
from llamasup.options.flags import long_name
from llamasup.options.model import FIELD_BY_SPELLING
from llamasup.options.render import render
from llamasup.options.roles import PRINT_AND_EXIT


def test_the_generated_files_are_current(flags):
    for path, text in generated_files(flags).items():
        assert path.read_text() == text, "run scripts/generate_options.py"


def test_every_option_of_the_pin_has_a_field(flags):
    serving = [flag for flag in flags.live if long_name(flag.names) not in PRINT_AND_EXIT]
    assert {name for flag in serving for name in flag.spellings} <= set(FIELD_BY_SPELLING)


def test_negative_twins_are_told_from_aliases(server, flags):
    """The binary's own completion script lists just the positive spellings."""
    script = subprocess.check_output([server, "--completion-bash"], text=True)
    positive = set(script.partition('opts="')[2].partition('"')[0].split())
    assert {name for flag in flags for name in flag.names} == positive


def test_a_comma_in_a_file_name_is_quoted(flags):
    arguments, _ = render(Options(lora=["/a,b.gguf", "/c"]), flags)
    argv = [word for argument in arguments for word in argument.words]
    assert argv == ["--lora", '"/a,b.gguf"', "--lora", "/c"]
