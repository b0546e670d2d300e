"""`llamasup check`: command lines against the real binary."""

import json
import os
import shlex

import pytest

from llamasup.binary import environment
from llamasup.errors import ServerError
from llamasup.events import Notice
from running import llamasup
from tiny_model import write_tiny_model

CUDA_WITHOUT_DEVICE = 'echo "ggml_cuda_init: failed to initialize CUDA: no device" >&2'


def said(events):
    return "\n".join(event.text for event in events if isinstance(event, Notice))


def test_it_prints_the_command(server, tiny):
    argv = [str(server), "--model", str(tiny), "--ctx-size", "32768", "--flash-attn", "on"]
    words = [tiny, "--flash-attn", "on", "-c", "32k", "--port", "9"]
    assert json.loads(llamasup("check", *words, "--json").stdout)["argv"] == argv
    assert shlex.split(llamasup("check", *words).stdout) == argv


@pytest.mark.parametrize("command", ["check", "run"])
def test_faults_of_every_stage_come_at_once_with_status_2(command, tiny):
    words = "-c 12abc --no-mmap --lora missing.gguf -fa off -ctv q8_0 -dev GPU9 -ot a=b --alow-cpu"
    result = llamasup(command, tiny, *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: 7 faults:")
    assert "Did you mean --allow-cpu?" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause", "fix"),
    [
        ("--flash-attn", "needs a value", "on, off, auto"),
        ("-fa -c 512", "followed by the option -c", "on, off, auto"),
        ("--tensor-read-lazy on", "removed", "--lazy-mode"),
        ("--draft-max 4", "removed", "--spec-draft-n-max"),
        ("--no-mmap", "removed", "--load-mode none"),
        ("--ctx-sise 4", "not an option", "--ctx-size"),
        ("-c4096", "needs a space", "-c 4096"),
        ("-c 12abc", "not a whole number", "32k"),
        ("--temp 0,7", "not a number", "0.7"),
        ("--alias --metrics", "followed by the option --metrics", "--alias=VALUE"),
        ("--allowed-hosts --metrics", "followed by the option --metrics", "Add it"),
        ("--alias --allow-cpu", "followed by the option --allow-cpu", "Add it"),
        ("--allowed-hosts http://a", "wrong form", "without scheme"),
        ("--drain-timeout soon", "not a duration", "20s"),
        ("-c 12abc -c 512", "not a whole number", "32k"),
        ("--spec-type draft-simple", "without a draft model", "--spec-draft-model"),
        ("-ngl 0 -md {model} -ngld 99", "CPU build", "--allow-cpu"),
        ("--lora {model}", "is a model, not a LoRA adapter", "right file"),
        ("--log-file /no/such/folder/log", "cannot be written", "permissions"),
        ("--log-prompts-dir {model}/prompts", "cannot be written", "permissions"),
        ("--host a..b", "no address", "IP address"),
        ("--jinja false", "is a switch", "--no-jinja"),
        ("--metrics=1", "is a switch", "without a value"),
        ("other.gguf", "belongs to no option", "Remove"),
        ("--kv-unified-per-slot 0", "out of range", "1 or more"),
        ("-c -1", "out of range", "0 or more"),
        ("-np 300", "too large", "256"),
        ("-ctv q8_0 -fa off", "needs flash attention", "--flash-attn on"),
        ("-sm tensor -fa off", "needs flash attention", "--flash-attn on"),
        ("--no-kv-unified", "overridden", "--parallel"),
        ("--chat-template chatlm", "neither a built-in name", "chatml"),
        ("--chat-template llama3", "literal text", "--no-jinja"),
        ("--chat-template '{% if'", "not supported", "template"),
        ("--grammar 'root ::= digit'", "digit is missing", "Define"),
        ("--grammar 'root ::= [a]' --ignore-eos", "from ending", "Leave one out"),
        ("--grammar 'root ::= [a]' -j {}", "set the same thing", "Keep one"),
        ("--embedding -b 2048", "would be lowered", "--ubatch-size 2048"),
        ("-ub 4096 -b 512", "would be lowered", "--batch-size 4096"),
        ("--rerank --pooling mean", "rank pooling", "Leave --pooling out"),
        ("--ui-config {bad", "not valid JSON", "quoting"),
        ("--lora no.gguf", "no.gguf does not exist", "Check the path"),
        ("--mmproj no.gguf", "no.gguf does not exist", "Check the path"),
        ("--grammar-file no.gbnf", "no.gbnf does not exist", "Check the path"),
        ("--slot-save-path /dev/null", "not a folder", "Name one"),
        ("-ngl 99", "CPU build", "--allow-cpu"),
        ("-ngl all", "CPU build", "--allow-cpu"),
        ("--models-dir .", "router mode", "llamasup run"),
        ("--gpt-oss-20b-default", "preset", "hf:OWNER/REPO"),
        ("--connect", "tunnel", "--api-key"),
        ("--version", "prints and exits", "binary itself"),
        ("-hf a/b", "set the same thing", "Keep one"),
        ("--api-key ''", "empty", "Give a key"),
        ("--ssl-key-file {model}", "needs both", "--ssl-cert-file"),
        ("--ssl-key-file {model} --ssl-cert-file {model}", "cannot be used", "PEM"),
        ("--host 127.0.0.1:80", "no address", "--port"),
        ("--cors-origins example.com", "wrong form", "https://HOST"),
        ("--host 0.0.0.0 --tools all --allow-unauthenticated-tools", "no API key", "--no-key"),
        ("--host 0.0.0.0 --tools all", "without an API key", "LLAMA_API_KEY"),
        ("--host 127.0.0.1,:: --agent", "without an API key", "LLAMA_API_KEY"),
        ("--host 0.0.0.0 --mcp-servers-json {}", "without an API key", "LLAMA_API_KEY"),
    ],
)
def test_refused_with_cause_and_fix(refusal, tiny, words, cause, fix):
    message = refusal(tiny, *shlex.split(words.replace("{model}", str(tiny))))
    assert cause in message
    assert fix in message
    assert "faults:" not in message  # one mistake, one fault


@pytest.mark.parametrize(
    ("words", "rendered"),
    [
        ("--ctx-size=512", "--ctx-size 512"),
        ("--ctx_size 2K", "--ctx-size 2048"),
        ("-c 512 -c 1024", "--ctx-size 1024"),
        ("-fa ON -ctv Q8_0", "--flash-attn on --cache-type-v q8_0"),
        ("-n -1 -nkvo", "--n-predict -1 --no-kv-offload"),
        ("--alias=--odd -a b", "--alias --odd,b"),
        ("-r a,b -r c", "--reverse-prompt a,b --reverse-prompt c"),
        ("--control-vector-layer-range 1 2", "--control-vector-layer-range 1 2"),
        ("--chat-template llama3 --no-jinja", "--no-jinja --chat-template llama3"),
        ("-ngl 0", "--n-gpu-layers 0"),
        ("-ngl 99 --device none", "--device none --n-gpu-layers 99"),
        ("--device NONE --chat-template ChatML", "--device none --chat-template chatml"),
        ("--allow_cpu --drain-timeout 1.5 --allowed-hosts=a", ""),
        ("--tools all", "--tools all"),
        ("--host 0.0.0.0 --api-key k --agent", "--agent"),
        ("--host ::1 --port 1 --api-prefix /a --cors-origins * --log-jsonl -lv 1", ""),
    ],
)
def test_what_is_plain_is_accepted(check, tiny, words, rendered):
    assert check(*shlex.split(words), tiny).argv[3:] == tuple(rendered.split())


def test_no_model_is_not_a_router(refusal):
    assert "No model is named" in refusal("-c", "512")
    assert "No model is named" in refusal("-c", "x")


def test_a_projector_is_told_from_a_model(check, refusal, tiny, tmp_path):
    projector = write_tiny_model(tmp_path / "projector.gguf", architecture="clip")
    assert check(tiny, "--mmproj", projector).argv
    assert "Pass it with --mmproj" in refusal(projector)
    assert "turned off" in refusal(tiny, "--mmproj", projector, "--context-shift")


def test_a_cache_type_must_fit_the_models_heads(refusal, tmp_path):
    model = write_tiny_model(tmp_path / "narrow.gguf", heads=8)
    assert "head size, 16" in refusal(model, "-ctk", "q8_0")


def test_more_context_than_the_model_has_is_a_warning(check, events, tiny):
    check(tiny, "-c", "64k", "-np", "2")
    assert not said(events)
    check(tiny, "-c", "64k")
    assert "32768 tokens" in said(events)


def test_a_ubatch_above_the_default_batch_is_a_warning(check, events, tiny):
    assert check(tiny, "--embedding", "-ub", "8192").options.batch_size == 8192
    assert said(events) == ""
    check(tiny, "-ub", "8192")
    assert "Add --batch-size 8192" in said(events)


def test_the_dry_run_has_no_side_effects(check, tiny, tmp_path):
    (tmp_path / "log").write_text("kept")
    check(tiny, "--log-file", tmp_path / "log", "--log-prompts-dir", tmp_path / "prompts")
    assert (tmp_path / "log").read_text() == "kept"
    assert not (tmp_path / "prompts").exists()


def test_the_dry_run_calls_no_rpc_server(check, tiny, wrapped, tmp_path):
    recording = wrapped(f'echo "$@" >> {tmp_path}/calls')
    assert "--rpc" in check(tiny, "--rpc", "127.0.0.1:1", "-dev", "RPC0", server=recording).argv
    assert "--rpc" not in (tmp_path / "calls").read_text()


def test_a_pipe_is_not_drained(refusal, tiny, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tiny, "--grammar-file", tmp_path / "pipe")


@pytest.mark.parametrize(
    "words",
    [
        "--api-key=SECRET_é",
        "--apikey SECRET",
        "--apikey=SECRET",
        "--api-key -SECRET",
        "--api-key one SECRET",
        "--hf-token SECRET -c x",
        "--connect-code SECRET",
        "LLAMA_API_KEY=SECRET",
        "'--api-key SECRET'",
        "--api-key one, SECRET -hf a/b",
        "--mcp-servers-json {SECRET",
        "--model-url SECRET",
    ],
)
def test_errors_do_not_repeat_secrets(refusal, tiny, words):
    assert "SECRET" not in refusal(tiny, *shlex.split(words))
    assert "SECRET" not in refusal(*shlex.split(words))


def test_inherited_options_are_ignored_and_named(check, events, tiny, tmp_path, monkeypatch):
    stray = {"LLAMA_ARG_DRAFT_MAX": "1", "LLAMA_ARG_NO_JINJA": "0", "AIP_MODE": "PREDICTION"}
    for name, value in {**stray, "CUDA_VISIBLE_DEVICES": "1", "HF_TOKEN": "t"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("broken")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    variables = check(tiny).environment
    assert not {*stray, "HF_TOKEN"} & set(variables)
    assert variables["CUDA_VISIBLE_DEVICES"] == "1"
    assert variables["XDG_CONFIG_HOME"] != str(tmp_path)
    assert all(name in said(events) for name in [*stray, "config.ini"])


def test_the_system_config_is_a_warning_on_other_binaries(
    check, events, tiny, wrapped, monkeypatch
):
    monkeypatch.setattr(environment, "SYSTEM_CONFIG", tiny)
    check(tiny)
    assert "cannot be hidden" not in said(events)
    check(tiny, server=wrapped(""))
    assert "cannot be hidden" in said(events)


def test_allow_cpu_permits_gpu_layers_and_says_so(check, events, tiny):
    assert not check(tiny, "-ngl", "99", "--allow-cpu").offload.required
    assert "runs on the CPU" in said(events)


def test_a_gpu_build_without_a_device_fails_with_status_1(tiny, wrapped):
    result = llamasup("run", tiny, "--server", wrapped(CUDA_WITHOUT_DEVICE), "-dev", "CUDA0")
    assert result.returncode == 1
    assert "failed to initialize CUDA" in result.stderr
    assert "--allow-cpu" in result.stderr


def test_a_gpu_build_without_a_device_may_be_asked_for_the_cpu(check, refusal, tiny, wrapped):
    server = wrapped(CUDA_WITHOUT_DEVICE)
    with pytest.raises(ServerError):
        check(tiny, server=server)
    assert "12abc" in refusal(tiny, "-c", "12abc", server=server)
    assert check(tiny, "-ngl", "0", server=server).argv
    assert check(tiny, "--device", "none", server=server).argv
    assert check(tiny, "--allow-cpu", server=server).argv


def test_the_binary_is_chosen_in_order(check, events, tiny, wrapped, tmp_path, monkeypatch):
    named = wrapped("")
    assert check(tiny, server=named).binary.path == named
    monkeypatch.delenv("LLAMASUP_SERVER")
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    on_path = named.rename(tmp_path / "llama-server")
    assert check(tiny).binary.path == on_path
    assert "from PATH" in said(events)


def test_a_typo_is_reported_before_a_first_build(refusal, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMASUP_SERVER")
    monkeypatch.setenv("LLAMASUP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--ctx-size" in refusal(tiny, "--ctx-sise", "1")
    assert not (tmp_path / "home").exists()


def test_another_program_is_not_taken_for_a_server(refusal, tiny):
    assert "not llama-server's" in refusal(tiny, server="/bin/echo")
    assert "not an executable file" in refusal(tiny, server=tiny)
    assert "not an executable file" in refusal(tiny, server="~nobody-here/x")
