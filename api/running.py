"""`run`: map a model, load its weights into the cores, and generate there."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from waferscale.api import summaries
from waferscale.api.mapping import Core, command_words, mapped_fields, place, read_core, with_views
from waferscale.api.options import MapOptions, ModelArgument, Setup, resolve
from waferscale.api.records import Progress, quietly
from waferscale.api.results import Host, RunResult
from waferscale.api.saved import load
from waferscale.common.errors import InputError
from waferscale.common.files import PathLike
from waferscale.common.limits import MAX_TOKENS
from waferscale.common.units import parse_count
from waferscale.mapper.schedule import decode_phase, prefill_phase
from waferscale.models.checkpoint import hub
from waferscale.models.checkpoint.reader import open_checkpoint
from waferscale.models.checkpoint.tokenizer import Tokenizer, load_tokenizer
from waferscale.models.ops import Embed
from waferscale.models.quantization.formats import FORMATS
from waferscale.models.spec import Weights
from waferscale.runtime.decoder import Decoder
from waferscale.runtime.generation import (
    Limits,
    SequenceState,
    compare_with_reference,
    finished,
    generate,
    read_prompts,
    sampler,
    streamer,
)
from waferscale.runtime.host import check_memory
from waferscale.runtime.prompts import Prompt, encode, gather
from waferscale.wafer import executor

if TYPE_CHECKING:
    from waferscale.wafer.executor import Machine

DEFAULT_TOKENS = 32
TOY_TOKENS = 120
_TOP_LOGITS = 8


def run(
    model: ModelArgument | None = None,
    prompt: str | Sequence[str] | None = None,
    *,
    prompt_file: PathLike | Sequence[PathLike] | None = None,
    prompt_ids: str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]] | None = None,
    tokens: str | int | None = None,
    temperature: str | float | None = None,
    top_p: str | float | None = None,
    chat: bool = False,
    ignore_eos: bool = False,
    random_weights: bool = False,
    verify: bool = False,
    wipe_core: Core | None = None,
    spill: PathLike | None = None,
    core: Core | None = None,
    program: bool = False,
    on_text: Callable[[str], None] | None = None,
    on_progress: Progress = quietly,
    **options: Unpack[MapOptions],
) -> RunResult:
    """Generate on the emulated mesh. With no model: the built-in toy, on the teaching mesh. Raises `DoesNotFit`.

    `on_text` is given the first sequence's text as it comes: its prompt, and then each new piece.
    """
    typed = gather(prompt, prompt_file, prompt_ids)
    toy = model is None and not options.get("mapping")
    if model is None and (saved := options.get("mapping")):
        model = load(saved).source
    if toy:
        model = "toy"
        if all(value in (None, ()) for key, value in options.items() if key != "seed"):
            options["layers_per_stage"] = 1  # Slower than one stage, but it shows a pipeline.
        options["hw"] = options.get("hw") or "teach"
    if options.get("batch") is None and len(typed) > 1:
        options["batch"] = len(typed)
    setup = resolve(model, options)
    problem, progress = setup.problem, on_progress
    _check_executable(setup)
    default_tokens = TOY_TOKENS if toy else DEFAULT_TOKENS
    most_tokens = parse_count(default_tokens if tokens is None else tokens, "--tokens", most=MAX_TOKENS)
    choose = sampler(temperature, top_p, problem.seed)
    shown, wiped = read_core(core, problem.hardware, "--core"), read_core(wipe_core, problem.hardware, "--wipe-core")
    command = command_words(
        "run",
        setup,
        prompt=[each for each in typed if isinstance(each, str)],
        prompt_ids=[",".join(map(str, each)) for each in typed if not isinstance(each, str)],
        tokens=most_tokens,
        temperature=temperature,
        top_p=top_p,
        chat=chat,
        ignore_eos=ignore_eos,
        random_weights=random_weights,
        wipe_core=wiped and "{1},{2},{0}".format(*wiped),
    )

    progress("Mapping", 0)
    # Before the tokenizer, which may be behind a licence gate. A text has at most a token for each byte.
    room = max((len(each.encode(errors="replace") if isinstance(each, str) else each) for each in typed), default=1)
    mapping = place(setup, command, room, max(len(typed), 1))
    tokenizer = _tokenizer(setup, needed=not random_weights or any(isinstance(each, str) for each in typed))
    prompts = encode(typed, tokenizer, chat, problem.spec.vocab)
    longest = _check_prompts(setup, prompts)
    span = min(longest + most_tokens - 1, problem.context)
    decoder = Decoder(mapping, len(prompts), span)
    prefills = {length: prefill_phase(mapping, length - 1) for length in {len(each.ids) for each in prompts}}
    programs = [
        decoder.program(decoder.microbatch, span - 1),
        *(r.program for p in prefills.values() for r in p.passes),
    ]
    host_bytes = executor.host_bytes(programs)
    check_memory(host_bytes, spilled=spill is not None)
    weights = _weights(setup, random_weights)

    with (
        executor.when_compiling(lambda: progress("Compiling the kernels, which happens once", 0)),
        executor.Machine(programs[0], spill=None if spill is None else Path(spill)) as machine,
    ):
        for early in programs[:2]:  # Compile now: once text is streaming, no progress is shown.
            machine.prepare(early)
        times = [time.perf_counter()]
        _load(machine, weights, progress)
        warnings = list(setup.warnings)
        if wiped and not machine.wipe(*wiped):
            warnings.append("--wipe-core names a core that no stage uses.")
        times.append(time.perf_counter())
        read_prompts(machine, prompts, prefills, progress)
        times.append(time.perf_counter())
        states = [SequenceState(each) for each in prompts]
        ends = () if ignore_eos else (*problem.spec.eos_ids, *(tokenizer.eos_ids if tokenizer else ()))
        show = streamer(tokenizer, prompts[0], on_text)
        limits = Limits(most_tokens, problem.context, frozenset(ends))
        last, seconds = generate(machine, decoder, states, limits, choose, verify, show, progress)

    progress("Counting the traffic", 0)
    first_logits, sequences = states[0].logits[0], tuple(finished(each, tokenizer) for each in states)
    if any(each.stopped_by == "context" for each in states):
        warnings.append(f"The context of {problem.context:,} tokens is full. Raise --context to generate more.")
    if not np.isfinite(first_logits).all():
        warnings.append("Some logits are not finite. Try a wider --kv-dtype or --activation-dtype.")
    prompt_phase = prefills[len(prompts[0].ids)]
    first = summaries.first_token(mapping, prompt_phase, decode_phase(mapping, len(prompts[0].ids), 1))
    timing = summaries.decode_timing(mapping, last.phase, last.position + 1, first)
    fields = mapped_fields(
        replace(setup, warnings=tuple(warnings)),
        command,
        mapping,
        [last.phase],
        summaries.executed(last.phase.passes, last.position, last.outcomes),
        timing,
    )
    top = np.argsort(-first_logits, kind="stable")[:_TOP_LOGITS]
    result = RunResult(
        **fields,
        token_ids=sequences[0].token_ids,
        text=sequences[0].text,
        top_logits=tuple((int(token), float(first_logits[token])) for token in top),
        sequences=sequences,
        host=Host(
            sum(len(each.ids) for each in states) / seconds, times[2] - times[1], times[1] - times[0], host_bytes
        ),
        verification=compare_with_reference(problem.spec, weights, states, progress) if verify else None,
    )
    return with_views(result, last.phase, shown, program, simulate=False)


def _check_executable(setup: Setup) -> None:
    spec, context = setup.problem.spec, setup.problem.context
    if not spec.executable:
        raise InputError(
            " ".join([f"This {spec.family} model can be mapped but not executed: use `waferscale map`.", *spec.notes])
        )
    for stored in {op.matrix_format for op in spec.ops}:
        if stored.name not in FORMATS or stored.zero_bits or stored.block > 1:
            raise InputError(f"Weights in {spec.dtype} can be mapped but not executed. Choose a type with --dtype.")
    for op in spec.ops:
        if isinstance(op, Embed) and op.by == "position" and context > op.rows - op.offset:
            raise InputError(f"--context {context:,} is past the model's table of {op.rows - op.offset:,} positions.")


def _check_prompts(setup: Setup, prompts: Sequence[Prompt]) -> int:
    """Returns the longest one's length."""
    problem, longest = setup.problem, max(len(each.ids) for each in prompts)
    if len(prompts) > problem.batch:
        raise InputError(f"--batch {problem.batch} holds fewer sequences than the {len(prompts)} prompts.")
    if longest > problem.context:
        raise InputError(
            f"A prompt of {longest:,} tokens is past the context of {problem.context:,}. Raise --context or shorten it."
        )
    return longest


def _tokenizer(setup: Setup, needed: bool) -> Tokenizer | None:
    model = setup.model
    folder = model.folder or (hub.fetch_tokenizer(model.repo) if model.repo and needed else None)
    return load_tokenizer(folder) if folder else None


def _weights(setup: Setup, random: bool) -> Weights:
    model = setup.model
    if random:
        from waferscale.models.random_weights import RandomWeights

        return RandomWeights(model.spec, setup.problem.seed)
    folder = model.folder or (hub.fetch_checkpoint(model.repo) if model.repo else None)
    if folder is None:
        raise InputError(f"{model.spec.name} has no published weights to load. Pass --random-weights to execute it.")
    return open_checkpoint(folder, model.spec)


def _load(machine: "Machine", weights: Weights, progress: Progress) -> None:
    done, total = 0, machine.load_bytes

    def advance(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        progress("Loading the weights into SRAM", done / total)

    machine.load(weights.read, advance)
